"""Whether the ranks have room for a large temporary allocation."""

import socket
from collections import Counter

import psutil
import torch

from runner.distributed.groups import ProcessGroups
from runner.process import available_memory


def all_have_room(needed: int, mesh: ProcessGroups) -> bool:
    """Whether each rank can allocate its `needed` bytes. All call it, and get the same answer.

    Ranks that share a machine's memory or a GPU must fit together.
    """
    device, place = mesh.device, socket.gethostname()
    if device.type == "cuda":
        place += f" {torch.cuda.get_device_properties(device).uuid}"
        free = torch.cuda.mem_get_info(device)[0]
        needed -= torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    else:
        free = available_memory()
        needed += psutil.Process().memory_info().rss  # which a container's limit must hold too
    ranks, totals = mesh.host.all_gather_object((place, free, needed)), Counter[str]()
    for place, _, size in ranks:
        totals[place] += size
    return all(totals[place] <= free for place, free, _ in ranks)
