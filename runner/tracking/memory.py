"""The most memory that this rank has used."""

import resource
import sys
from pathlib import Path

import torch


def peak_memory_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # where getrusage also counts the program that started this one
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split(maxsplit=1)[0]) / 2**10
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
