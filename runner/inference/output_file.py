"""Where `task=generate` writes. Only a path that the user gave is ever replaced."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from runner.config.generate import GenerateConfig
from runner.errors import RunError

SWEEP_POINT_OUTPUT = "generated.out"


@dataclass(frozen=True)
class OutputFile:
    path: Path
    is_given: bool

    @classmethod
    def of(cls, config: GenerateConfig, point_folder: Path | None) -> "OutputFile | None":
        """`point_folder` is the run's folder, if the run is a point of a sweep."""
        if config.output is not None:
            return cls(Path(config.output).expanduser(), is_given=True)
        if point_folder is not None:
            return cls(point_folder / SWEEP_POINT_OUTPUT, is_given=False)
        if config.mode in ("file", "knowledge", "response"):
            return cls(Path(f"{config.input}.out").expanduser(), is_given=False)
        return None

    @contextlib.contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._create() as file:
                yield file
        except OSError as error:
            raise RunError(f"can't write the output: {error.strerror}") from error

    def _create(self) -> TextIO:
        """If the default name is taken, NAME.out becomes NAME.2.out, NAME.3.out and so on."""
        path, numbers = self.path, itertools.count(2)
        while True:
            with contextlib.suppress(FileExistsError):
                return path.open("w" if self.is_given else "x", encoding="utf-8", newline="\n")
            path = self.path.with_suffix(f".{next(numbers)}.out")
