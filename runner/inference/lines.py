"""A file of one item a line, whose errors are reported by line number."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runner.data.preprocessing.decoding import TextFile, opened
from runner.data.preprocessing.formats import check_is_text
from runner.errors import InputError

T = TypeVar("T")

MAX_FAULTS = 10
LONGEST_LINE = 4_000_000


class Lines:
    def __init__(self, key: str, path: str) -> None:
        self.path, self.name = path, f"{key}={path}"
        with opened(Path(path).expanduser()) as file:
            text = TextFile(file, Path(path))
            check_is_text(text)
            self.head = text.head
            self._numbered = [self._whole(text.line, line) for line in text.lines(LONGEST_LINE + 2)]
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
        """Apply `read` to each line. One error lists the first lines on which it fails."""
        items, faults = [], []
        for number, text in self._numbered:
            try:
                items.append(read(text))
            except InputError as error:
                faults.append(f"{self.name}, line {number}: {error}")
                if len(faults) == MAX_FAULTS:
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
