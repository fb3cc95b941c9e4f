"""Recognizing the validation and test files that a corpus keeps beside its training files.

The words are those that Hugging Face's `datasets` goes by. A title may have them too, as in
`the-test-of-time.txt`, so the rest of the name and the other files' names count as well.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.data.indexed import BIN
from runner.data.preprocessing.formats import named_format, uncompressed_name

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")  # in the order of `data.split`
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "heldout", "holdout"), VALID),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
FILLERS = ("of", "data", "dataset", "set", "split", "part", "shard")


class Name(NamedTuple):
    """The name of a file or a folder. That of `wiki.test.03.txt` is ("test", ("wiki",), True)."""

    split: str | None  # of its last word that names one
    other_words: tuple[str, ...]
    ends_in_split: bool

    @classmethod
    def of(cls, text: str) -> "Name":
        words = [word for word in re.findall(r"[^\W\d_]+", text.lower()) if word not in FILLERS]
        for index in reversed(range(len(words))):
            if split := SPLIT_OF_WORD.get(words[index]):
                return cls(split, (*words[:index], *words[index + 1 :]), index == len(words) - 1)
        return cls(None, tuple(words), False)


def held_out_by_name(files: Sequence[Path]) -> dict[Path, str]:
    """The split of each validation or test file. Empty if that would leave nothing to train on."""
    if len(files) < 2:
        return {}
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    names = {file: list(_names(file.absolute().relative_to(root))) for file in files}
    every = {name for path in names.values() for name in path}
    of_training = {name.other_words for name in every if name.split == TRAIN}
    of_no_split = {name.other_words for name in every if name.split is None}

    def means_its_split(name: Name, file: Path) -> bool:
        if name.other_words in of_training:  # as wiki.test.txt beside wiki.train.txt
            return True
        format = "tokens" if file.suffix.lower() == BIN else named_format(file)
        if format is None:  # such as source code, with its tests
            return False
        if not name.other_words or name.other_words in of_no_split:
            return True
        is_data_set = format != "text" and name is names[file][-1]  # and so has no title
        return name.ends_in_split + is_data_set + bool(of_training) >= 2

    def split_of(file: Path) -> str | None:
        """The outermost name decides."""
        return next((n.split for n in names[file] if n.split and means_its_split(n, file)), None)

    held_out = {file: split for file in files if (split := split_of(file)) and split != TRAIN}
    return held_out if len(held_out) < len(files) else {}


def _names(path: Path) -> Iterator[Name]:
    return map(Name.of, (*path.parts[:-1], uncompressed_name(path).stem))
