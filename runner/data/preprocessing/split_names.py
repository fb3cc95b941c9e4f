"""Recognizing the validation and test files that a corpus keeps beside its training files.

A file or folder is held out only if a sibling has the same name with a word for training in place
of the word for its split, as `wiki.train.txt` has beside `wiki.test.txt`. Numbers and `FILLERS` are
ignored, and a sibling's name may end at that word, as `train.txt` does beside `test_unseen.txt`.

Without such a sibling, a name is ambiguous if the word for a split is all that it has, or all that
it adds to a sibling's name. Every other file is for training.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.data.preprocessing.formats import uncompressed_name

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")  # in the order of `data.split`
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "heldout", "holdout"), VALID),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
FILLERS = ("data", "dataset", "set", "split", "part", "shard")
# Markup and source code. The name of such a file is a title, and says nothing of a split.
DOCUMENTS = re.compile(
    r"\.(md|mdx|markdown|rst|adoc|org|tex|html?|css|ya?ml|toml|ini|cfg|ipynb"
    r"|py|sh|c|h|cc|cpp|hpp|cu|cs|go|rs|java|kt|scala|swift|[jt]sx?|rb|php|lua|r|jl|sql)"
)
_SHARD = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?")  # as `datasets` numbers its files
_WORD_GAP = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
_JOINED_FILLER = re.compile(f"({'|'.join(SPLIT_OF_WORD)})(?:{'|'.join(FILLERS)})")  # as in testset


class Name(NamedTuple):
    """The words of a file's or folder's name, around the last one that names a split."""

    folder: Path  # that it is in
    before: tuple[str, ...]
    split: str | None = None
    after: tuple[str, ...] = ()

    @classmethod
    def of(cls, folder: Path, text: str) -> "Name":
        words = tuple(_words(text))
        for index in reversed(range(len(words))):
            if split := SPLIT_OF_WORD.get(words[index]):
                return cls(folder, words[:index], split, words[index + 1 :])
        return cls(folder, words)

    def has_training_sibling(self, names: "set[Name]") -> bool:
        sibling = self._replace(split=TRAIN)
        return sibling in names or sibling._replace(after=()) in names

    def is_only_a_split(self, names: "set[Name]") -> bool:
        others = self.before + self.after
        return not others or Name(self.folder, others) in names


class NamedSplits(NamedTuple):
    held_out: dict[Path, str]  # the split of each validation or test file
    ambiguous: list[Path]


def splits_by_name(files: Sequence[Path]) -> NamedSplits:
    """Of the names on a file's path, the outermost one that is held out decides."""
    if len(files) < 2:
        return NamedSplits({}, [])
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    paths = {file: list(_names(file.absolute().relative_to(root))) for file in files}
    names = {name for path in paths.values() for name in path}
    held_out, ambiguous = {}, {}
    for file, path in paths.items():
        candidates = [(name, name.split) for name in path if name.split and name.split != TRAIN]
        paired = [split for name, split in candidates if name.has_training_sibling(names)]
        lone = [split for name, split in candidates if name.is_only_a_split(names)]
        if paired:
            held_out[file] = paired[0]
        elif lone and not _is_document(file) and all(name.split != TRAIN for name in path):
            ambiguous[file] = lone[0]
    if len(ambiguous) == len(files) and len(set(ambiguous.values())) == 1:
        return NamedSplits({}, [])  # the shards of one split, which the path asks for
    return NamedSplits(held_out, list(ambiguous))


def _is_document(file: Path) -> bool:
    return bool(DOCUMENTS.fullmatch(uncompressed_name(file).suffix.lower()))


def _names(path: Path) -> Iterator[Name]:
    for folder in reversed(path.parents[:-1]):
        yield Name.of(folder.parent, folder.name)
    if not _is_document(path):
        file = uncompressed_name(path)
        ends_in_split = file.suffix[1:].lower() in SPLIT_OF_WORD  # as corpus.dev does
        yield Name.of(path.parent, file.name if ends_in_split else file.stem)


def _words(text: str) -> Iterator[str]:
    for word in map(str.lower, _WORD_GAP.split(_SHARD.sub("", text))):
        if word and word not in FILLERS:
            yield joined[1] if (joined := _JOINED_FILLER.fullmatch(word)) else word
