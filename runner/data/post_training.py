"""The samples of DPO and GRPO. Each is one record, which is stored as two documents.

With data.seq_len=6 and the end token E, the prompt "a b" with the completions "c d" and "e" is:

    tokens   a  b  c  d  E  0      a  b  e  E  0  0      [2, seq_len]: chosen, then rejected
    labels   -  c  d  E  -  -      -  e  E  -  -  -      - is `IGNORE`

No model sees that padding, which `train/objectives/rows.py` takes out again. A sample of GRPO is a
`StoredPrompt`, until its objective draws a completion for it.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.config.data import DataConfig
from runner.config.objective import COMPUTES_LOSS, completion_tokens
from runner.data.answers import accepted_answers
from runner.data.indexed import IndexedDataset
from runner.data.preprocessing.corpus import Corpus
from runner.data.preprocessing.whole_records import stored_record
from runner.data.records import Integers, Records, WholeRecords
from runner.data.sample import IGNORE, Sample, Samples
from runner.data.sample_format import SampleFormat
from runner.data.token_files import Span, Stream, TokenFile, TokenFiles
from runner.errors import InputError
from runner.tokenizers.tokenizer import Ids, Tokenizer


@dataclass(frozen=True, eq=False)
class StoredPrompt:
    ids: list[int]
    max_tokens: int  # of a completion
    stored: Ids

    @property
    def record(self) -> Mapping[str, Any]:
        """A new copy each time, which a reward function may change."""
        return stored_record(self.stored)


class _TwoDocuments(WholeRecords):
    """A sample for each record, in the order of the files."""

    def __len__(self) -> int:
        return len(self._samples.length)

    def describe(self) -> str:
        return f"{len(self):,} records"

    @functools.cached_property
    def _samples(self) -> Records:
        return self._kept(self._records)

    def _documents(self, index: int) -> list[tuple[Ids, NDArray[np.bool_]]]:
        """The ids of each, and whether they are in a prompt."""
        name = self.stream.spans[self._samples.span[index]].file
        file, start, documents = self._open(name), int(self._samples.start[index]), []
        for _ in range(2):
            stop = int(file.document_edges(start, start + 1)[-1])
            documents.append((file.tokens.read(start, stop), file.in_prompt(start, stop)))
            start = stop
        self.files.check_unchanged(name)
        return documents

    def _records_in(self, number: int, span: Span) -> Integers:
        file = self._open(span.file)
        edges = file.document_edges(0, len(file.tokens))
        starts, lengths = edges[:-1], np.diff(edges)
        first_labels = file.next_outside_prompts(starts + 1) - starts
        sizes = self._sizes(lengths.reshape(-1, 2), first_labels.reshape(-1, 2))
        records = np.stack([np.full_like(starts[::2], number), starts[::2], *sizes])
        return records[:, (span.start <= starts[::2]) & (starts[::2] < span.stop)]

    def _sizes(self, lengths: Integers, first_labels: Integers) -> tuple[Integers, Integers]:
        """Each record's length and first label, from those of its documents, [records, 2]."""
        return lengths.max(1), first_labels.max(1)

    def _open(self, name: TokenFile) -> IndexedDataset:
        file = self.files.open(name)
        assert isinstance(file, IndexedDataset)
        return file


class Pairs(_TwoDocuments):
    def __getitem__(self, index: int) -> Sample:
        tokens = np.zeros((2, self.length), np.int64)
        labels = np.full((2, self.length), IGNORE, np.int64)
        for side, (ids, in_prompt) in enumerate(self._documents(index)):
            length = min(len(ids), self.length)
            tokens[side, :length] = ids[:length]
            labels[side, : length - 1] = np.where(
                in_prompt[1:length], IGNORE, tokens[side, 1:length]
            )
        return {"tokens": tokens, "labels": labels}


class Prompts(_TwoDocuments):
    """A record is as long as its prompt and the longest completion. Only the latter is ever cut."""

    def __init__(
        self, stream: Stream, data: DataConfig, files: TokenFiles, max_tokens: int
    ) -> None:
        super().__init__(stream, data, files)
        self.max_tokens = max_tokens

    def __getitem__(self, index: int) -> Sample:
        (ids, _), (stored, _) = self._documents(index)
        prompt = StoredPrompt(ids.tolist(), int(self._samples.length[index]) - len(ids), stored)
        return {"prompts": np.array(prompt, object), "counts": np.array(True)}

    def all_records(self) -> Iterator[Mapping[str, Any]]:
        for span in self.stream.spans:
            file = self._open(span.file)
            for start, stop in file.document_edges(0, len(file.tokens))[1:].reshape(-1, 2):
                yield stored_record(file.tokens.read(start, stop))

    def losses(self) -> str | None:
        found = super().losses()
        return found and f"with completions of generate.max_tokens={self.max_tokens}, {found}"

    def _sizes(self, lengths: Integers, first_labels: Integers) -> tuple[Integers, Integers]:
        return lengths[:, 0] + self.max_tokens, lengths[:, 0]


class PairFormat(SampleFormat):
    def records(self, stream: Stream, data: DataConfig, files: TokenFiles, *_: int) -> WholeRecords:
        return Pairs(stream, data, files)

    def example(self, tokenizer: Tokenizer) -> None:
        return None


class RolloutFormat(SampleFormat):
    @property
    def repeats(self) -> int:
        return self.config.objective.group_size

    def records(self, stream: Stream, data: DataConfig, files: TokenFiles, *_: int) -> WholeRecords:
        return Prompts(stream, data, files, completion_tokens(self.config))

    def check_records(self, records: WholeRecords, name: str) -> None:
        """A missing answer would otherwise end the run in the step that reads it."""
        assert isinstance(records, Prompts)
        is_used = COMPUTES_LOSS.is_met(self.config) and self.config.objective.reward is None
        for number, record in enumerate(records.all_records() if is_used else (), 1):
            try:
                accepted_answers(record)
            except InputError as error:
                raise InputError(
                    f"{name}, record {number}: {error}, which the built-in reward compares a "
                    f"completion with; fix it, or set objective.reward. It is {record!r:.200}"
                ) from error

    def check_ids(self, corpus: Corpus) -> None:
        """The stored records' bytes are no ids. A prompt's are checked when it is decoded."""

    def mask_padding(self, samples: Samples, rows: NDArray[np.bool_]) -> None:
        samples["counts"][rows] = False

    def example(self, tokenizer: Tokenizer) -> None:
        return None
