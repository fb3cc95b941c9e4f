"""The `data.*`, `prepare.*` and `samples.*` keys."""

import difflib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from runner.config.references import reference_problems
from runner.config.section import Count, Index, NonNegative, Place, Positive, Section
from runner.files import output_problems


def _as_ranges(value: object) -> object:
    """One range may be given without the list around it."""
    is_one = isinstance(value, list) and value and not isinstance(value[0], list | tuple)
    return [value] if is_one else value


class DataConfig(Section):
    path: str | list[str] | None = None
    weights: list[Positive] | None = None
    text_field: str = "text"
    prompt_field: str = "prompt"
    completion_field: str = "completion"
    tokenizer: Place = "byte"
    seq_len: Count = 128
    isolate_documents: bool = False
    split: tuple[NonNegative, NonNegative, NonNegative] = (969, 30, 1)
    valid: dict[str, str] = {}
    skip: Annotated[list[tuple[Index, Index]], BeforeValidator(_as_ranges)] = []
    seed: Index | None = None
    cache_dir: Place | None = None
    provider: str | None = None

    @property
    def paths(self) -> list[str]:
        """`path` as a list, which is empty for the built-in text."""
        return [self.path] if isinstance(self.path, str) else self.path or []

    def problems(self) -> Iterator[str]:
        """What is wrong with these keys, as far as shows without reading any file."""
        for path in self.paths if self.provider is None else []:
            yield from _path_problems("data.path", path)
        for name, path in self.valid.items():
            yield from _path_problems(f"data.valid.{name}", path)
        yield from reference_problems("data.provider", self.provider)
        if self.cache_dir is not None and not os.path.isdir(self.cache_dir):  # noqa: PTH112
            yield from output_problems("data.cache_dir", self.cache_dir, folder=True)
        if self.weights is not None and len(self.weights) != max(len(self.paths), 1):
            yield (
                f"data.weights has {len(self.weights)} values and data.path has "
                f"{len(self.paths)}; give one weight for each path"
            )
        if not any(self.split):
            yield "data.split needs a share above zero, as in data.split=[969,30,1]"
        for start, stop in self.skip:
            if start >= stop:
                yield (
                    f"data.skip: [{start},{stop}] is empty, as a range stops before its second "
                    f"number; [{start},{start + 1}] is sample {start} alone"
                )


class PrepareConfig(Section):
    out: Place | None = None
    workers: Count | None = None


class SamplesConfig(Section):
    step: Count = 1


def matches(path: str) -> Iterator[Path]:
    """What `path` names: itself, the files of a `.bin`/`.idx` prefix, or a glob's matches."""
    path = os.path.expanduser(path)  # noqa: PTH111
    for names in ([path], [f"{path}.bin", f"{path}.idx"]):
        if found := [Path(name) for name in names if os.path.exists(name)]:  # noqa: PTH110
            return iter(found)
    return map(Path, glob.iglob(path, recursive=True))  # noqa: PTH207


def _path_problems(key: str, path: str) -> Iterator[str]:
    if next(matches(path), None) is None:
        siblings = map(str, matches(str(Path(glob.escape(path)).parent / "*")))
        near = difflib.get_close_matches(os.path.expanduser(path), list(siblings), 1, 0.85)  # noqa: PTH111
        hint = f"; did you mean {near[0]}?" if near else ""
        yield f"{key}: there is no file, folder, glob match or .bin/.idx prefix {path}{hint}"
