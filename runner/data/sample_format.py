"""The data side of an objective: what its samples hold, and how they are made, checked and padded.

data.path     -> windows or packed records -> from_text     -> collate -> mask_padding
data.provider -> the user's data sets      -> from_provider -> collate -> mask_padding
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.config.schema import Config
from runner.data.packing import PackedRecords
from runner.data.preprocessing.corpus import Corpus
from runner.data.records import WholeRecords
from runner.data.sample import IGNORE, Dataset, Sample, Samples
from runner.data.token_files import Stream, TokenFiles, data_path
from runner.errors import InputError
from runner.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class SampleFormat:
    """`tokens` and `labels`, [sequence], for next-token prediction. Other formats subclass it."""

    config: Config
    full_windows = False  # if true, held-out text leaves out its last, padded window

    @property
    def repeats(self) -> int:
        """How many training samples in a row are the same one."""
        return 1

    def special_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The ids that it adds to the text, for which the model needs embeddings."""
        return []

    def check_corpus(self, corpus: Corpus) -> None:
        """Raise an `InputError` if it can't make samples of this data."""

    def check_records(self, records: WholeRecords, name: str) -> None:
        """The same for what takes a pass over a source's records. It is called once for a job."""

    def check_ids(self, corpus: Corpus) -> None:
        """Raise an `InputError` if the model has no embedding for one of its tokens."""
        for source in corpus.every_source:
            for file, summary in source.parts:
                place = f"{source.name} ({data_path(file).name})"
                _check_ids(place, summary.lowest, summary.highest, self.config)

    def records(
        self, stream: Stream, data: DataConfig, files: TokenFiles, pad: int, seed: int, /
    ) -> WholeRecords:
        """The samples of `data.packing=records`."""
        return PackedRecords(stream, data, files, pad, seed)

    def from_text(self, dataset: Dataset, tokenizer: Tokenizer) -> Dataset:
        """Transform the next-token samples that `data.path` gives."""
        return dataset

    def from_provider(self, sample: Any, index: int) -> Sample:
        """Check and convert a sample of `data.provider`."""
        name = f"data.provider={self.config.data.provider}"
        if not isinstance(sample, Mapping) or not {"tokens", "labels"} <= sample.keys():
            raise InputError(f"{name}: sample {index} must be a dict with tokens and labels")
        arrays = {key: np.asarray(sample[key]) for key in ("tokens", "labels")}
        for key, values in arrays.items():
            if values.dtype.kind == "f":  # inputs or targets of the user's own model, not ids
                # Python's floats become float64 in NumPy, and float32 in PyTorch.
                is_array = hasattr(sample[key], "dtype")
                arrays[key] = values if is_array else values.astype(np.float32)
            elif values.dtype.kind in "iub":
                arrays[key] = ids = values.astype(np.int64)
                ids = ids[ids != IGNORE] if key == "labels" else ids
                lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=0))
                _check_ids(f"{name}: sample {index}", lowest, highest, self.config)
            else:
                raise InputError(f"{name}: the {key} of sample {index} are not integers or floats")
        return {**sample, **arrays}

    def mask_padding(self, samples: Samples, rows: NDArray[np.bool_]) -> None:
        """Take the `rows` that only fill up a batch out of the loss and its count, in place."""
        samples["labels"][rows] = IGNORE

    def example(self, tokenizer: Tokenizer) -> Sample | None:
        """A sample with the real ones' fields and shapes, or None if only the data knows them."""
        data = self.config.data
        names = ["tokens", "labels", *(["documents"] if data.isolates else [])]
        window = {name: np.zeros(data.seq_len, np.int64) for name in names}
        return self.from_text([window], tokenizer)[0]


def text_format(config: Config) -> SampleFormat:
    """The format in which the model's family learns from text."""
    format: SampleFormat = (config.model.family.sample_format or SampleFormat)(config)
    return format


def _check_ids(place: str, lowest: int, highest: int, config: Config) -> None:
    if lowest < 0:
        raise InputError(f"{place} holds the token id {lowest}, but ids start at 0")
    if (size := config.model.vocab_size) is not None and highest >= size:
        raise InputError(
            f"{place} holds the token id {highest}, beyond model.vocab_size={size}; set "
            f"data.tokenizer to the one that made it, or model.vocab_size to {highest + 1} or more"
        )
