"""What a benchmark is to training and to `task=eval`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from runner.config.schema import Config
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer


class BenchmarkScore(NamedTuple):
    metrics: dict[str, float]
    generated: Sequence[dict[str, Any]] = ()  # for each record, what `eval.out` shows of it


class Benchmark(ABC):
    """The set `eval.KIND.NAME`. It is read and checked before the ranks start, and sent to each."""

    kind: ClassVar[str]
    fingerprint: str  # a digest of its records, wherever they are and whatever their format

    def __init__(self, name: str, path: str, tokenizer: Tokenizer, config: Config) -> None:
        self.name, self.key = name, f"eval.{self.kind}.{name}"
        self.fingerprint = self.prepare(path, tokenizer, config)

    @abstractmethod
    def prepare(self, path: str, tokenizer: Tokenizer, config: Config) -> str:
        """Read and tokenize the records, and return their fingerprint."""

    @abstractmethod
    def score(self, pipeline: Pipeline, config: Config) -> BenchmarkScore:
        """All ranks call it, and get the same."""
