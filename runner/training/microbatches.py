"""From a rank's samples to micro-batches on its device."""

import torch

from runner.data.iterators import Samples
from runner.parallel.batch import Batch


def micro_batches(samples: Samples, size: int, device: torch.device) -> list[Batch]:
    fields = {name: torch.from_numpy(array) for name, array in samples.items()}
    if device.type == "cuda":
        fields = {name: t.pin_memory().to(device, non_blocking=True) for name, t in fields.items()}
    ids = samples["sample_ids"]
    return [
        Batch({name: t[start : start + size] for name, t in fields.items()}, key=int(ids[start]))
        for start in range(0, len(ids), size)
    ]
