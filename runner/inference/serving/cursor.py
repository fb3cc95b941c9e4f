"""Reading a text that is still being generated.

A parser is written as if it had the whole text, with `yield from` before each read. A read yields
until enough text has arrived to decide it, so no result depends on how the text was cut.
"""

import string
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Cursor:
    def __init__(self, text: str = "") -> None:
        self.text, self.at = text, 0
        self.is_complete = False  # no more text will arrive

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self.at == len(self.text) and not self.is_complete:
            yield
        return self.text[self.at : self.at + 1]

    def next(self) -> Reading[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def skip(self, characters: str = string.whitespace) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.at += 1

    def sees(self, literal: str) -> Reading[bool]:
        while not self.text.startswith(literal, self.at):
            ahead = self.text[self.at : self.at + len(literal)]
            if self.is_complete or not literal.startswith(ahead):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        """Move past `literal`, if it comes next."""
        if found := (yield from self.sees(literal)):
            self.at += len(literal)
        return found

    def take_word(self, *literals: str) -> Reading[str | None]:
        """Move past white space and one of `literals`. If none comes, stay before the space."""
        start = self.at
        yield from self.skip()
        for literal in literals:
            if (yield from self.take(literal)):
                return literal
        self.at = start
        return None

    def until(self, literal: str) -> Reading[str | None]:
        """Move past the next `literal`, and return the text before it; or else move to the end."""
        start = self.at
        while not (yield from self.take(literal)):
            if not (yield from self.next()):
                return None
        return self.text[start : self.at - len(literal)]
