"""From a rank's samples to micro-batches on its device."""

import torch

from runner.data.iterators import Samples
from runner.parallel.batch import Batch


def micro_batches(samples: Samples, size: int, device: torch.device) -> list[Batch]:
    fields = on_host = {name: torch.from_numpy(array) for name, array in samples.items()}
    if device.type == "cuda":
        fields = {name: t.pin_memory().to(device, non_blocking=True) for name, t in fields.items()}

    def micro_batch(rows: slice) -> Batch:
        return Batch(
            {name: tensor[rows] for name, tensor in fields.items()},
            key=int(samples["sample_ids"][rows.start]),
            host_documents=on_host["documents"][rows] if "documents" in on_host else None,
        )

    starts = range(0, len(samples["sample_ids"]), size)
    return [micro_batch(slice(start, start + size)) for start in starts]
