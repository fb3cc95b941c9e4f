"""The `data.*`, `prepare.*` and `samples.*` keys."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.section import Count, Index, NonNegative, Positive, Section


class DataConfig(Section):
    path: str | list[str] | None = None
    weights: list[Positive] | None = None
    tokenizer: str = "byte"
    seq_len: Count = 128
    split: tuple[NonNegative, NonNegative, NonNegative] = (969, 30, 1)
    valid: dict[str, str] = {}
    skip: list[tuple[Index, Index]] = []
    seed: Index | None = None
    cache_dir: str | None = None
    provider: str | None = None

    @property
    def paths(self) -> list[str]:
        """`path` as a list, which is empty for the built-in text."""
        return [self.path] if isinstance(self.path, str) else self.path or []

    def problems(self) -> Iterator[str]:
        """What is wrong with these keys, as far as shows without reading any file."""
        for path in self.paths:
            if not Path(path).expanduser().is_file():
                yield f"data.path: there is no file {path}"
        if not any(self.split):
            yield "data.split needs a share above zero, as in data.split=[969,30,1]"


class PrepareConfig(Section):
    out: str | None = None
    workers: Count | None = None


class SamplesConfig(Section):
    step: Count = 1
