"""A file of one item a line, whose faults are named by line number."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runner.data.preprocessing.decoding import read_text
from runner.errors import InputError

T = TypeVar("T")

MOST_FAULTS = 10
LONGEST_LINE = 4_000_000


class Lines:
    def __init__(self, key: str, path: str) -> None:
        self.path, self.name = path, f"{key}={path}"
        try:
            with Path(path).expanduser().open("rb") as file:
                lines = read_text(file, Path(path), LONGEST_LINE + 2, by_line=True)
                self._numbered = [self._whole(number, line) for number, line in lines]
        except OSError as error:
            raise InputError(f"{self.name} can't be read: {error.strerror}") from error
        while self._numbered and not self._numbered[-1][1].strip():
            self._numbered.pop()
        if not self._numbered:
            raise InputError(f"{self.name} is empty")

    @property
    def texts(self) -> list[str]:
        return [text for _, text in self._numbered]

    def without_blanks(self) -> "Lines":
        lines = copy.copy(self)
        lines._numbered = [(number, text) for number, text in self._numbered if text.strip()]
        return lines

    def parse(self, read: Callable[[str], T]) -> list[T]:
        """What `read` makes of each line, or one error with the first lines that it refuses."""
        items, faults = [], []
        for number, text in self._numbered:
            try:
                items.append(read(text))
            except InputError as error:
                faults.append(f"{self.name}, line {number}: {error}")
                if len(faults) == MOST_FAULTS:
                    break
        if faults:
            raise InputError.listing(faults)
        return items

    def _whole(self, number: int, line: str) -> tuple[int, str]:
        if len(text := line.removesuffix("\n")) > LONGEST_LINE:
            raise InputError(
                f"{self.name}, line {number}: it is too long, with over {LONGEST_LINE:,} characters"
            )
        return number, text


def json_of(line: str) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"it isn't JSON ({error.msg}, at column {error.colno}); write one whole value a line"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError("its JSON is too deep, or has too long a number") from error
