"""The samples of a model with `model.objective`, which are arrays of any kind and not tokens."""

from collections.abc import Mapping

import numpy as np

from runner.config.schema import Config
from runner.data.sample import Dataset, Sample
from runner.errors import InputError

RESERVED = ("tokens", "loss_mask", "sample_ids", "documents")


class ArraySamples:
    """A user's data set. It adds `loss_mask`, which is cleared in samples that pad a batch."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset, self.name = dataset, f"data.provider={config.data.provider}"

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        sample, place = self.dataset[index], f"{self.name}: sample {index}"
        if not isinstance(sample, Mapping) or "inputs" not in sample:
            raise InputError(f"{place} must be a dict with inputs, which the first layer gets")
        arrays = {name: np.asarray(values) for name, values in sample.items()}
        for name, values in arrays.items():
            if name in RESERVED:
                raise InputError(f"{place} has the field {name}, which is Lockstep's; rename it")
            if values.dtype.kind not in "fiub":
                raise InputError(f"{place}: its {name} should be numbers, and is {values.dtype}")
            if values.dtype == np.float64:  # NumPy's default, which no layer takes
                arrays[name] = values.astype(np.float32)
        return arrays | {"loss_mask": np.array(True)}
