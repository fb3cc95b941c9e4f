"""From a rank's samples to micro-batches on its device."""

import torch

from runner.data.iterators import Samples
from runner.kernels.host import to_device
from runner.nn.batch import Batch


def micro_batches(samples: Samples, size: int, device: torch.device) -> list[Batch]:
    fields = {name: to_device(array, device) for name, array in samples.items()}
    documents = samples.get("documents")

    def micro_batch(rows: slice) -> Batch:
        return Batch(
            {name: tensor[rows] for name, tensor in fields.items()},
            key=int(samples["sample_ids"][rows.start]),
            host_documents=None if documents is None else torch.from_numpy(documents[rows]),
        )

    starts = range(0, len(samples["sample_ids"]), size)
    return [micro_batch(slice(start, start + size)) for start in starts]
