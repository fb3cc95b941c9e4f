"""From a path in the config to its files, in an order that never varies, and to their splits."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.config.data import TOKEN_TYPES, matches
from runner.data.indexed import BIN, IDX, META, PROMPTS, beside
from runner.data.preprocessing.formats import (
    COMPRESSED,
    ReadOptions,
    named_format,
    uncompressed_name,
)
from runner.data.token_files import TokenFile, data_path, inspect_raw_file
from runner.errors import InputError

log = logging.getLogger(__name__)

METADATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")  # in any format
TABLES = ("metadata.csv", "metadata.tsv")  # as `datasets` keeps beside a folder's files
READ_ALIKE = {"json": "jsonl", "jsonl": "json", "csv": "tsv", "tsv": "csv"}
# Text files about the data. Ordinary words count only in capitals: history.txt may be a book.
NOTES = re.compile(
    r"(?i:(readme|changelog|(md5|sha\d*|check)sums?)([-_. ].*)?|licen[cs]es?([-.].*)?|copying)"
    r"|(LICEN[CS]E|COPYING|NOTICE|CHANGES|HISTORY|AUTHORS|CITATION|CONTRIBUT(ING|ORS)|MANIFEST"
    r"|CODE_OF_CONDUCT|VERSION)([-_. ].*)?"
)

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


class Found(NamedTuple):
    """One of the two lists is empty."""

    documents: list[Path]
    tokens: list[TokenFile]

    @property
    def paths(self) -> list[Path]:
        return self.documents or [data_path(file) for file in self.tokens]


def find(key: str, path: str, options: ReadOptions, *, held_out_too: bool = False) -> Found:
    """Of a `DatasetDict`, this is the training split, and with `held_out_too` the usual others."""
    files, left_out = set(), list[Path]()
    for match in matches(path):
        if match.is_dir():
            files.update(_data_among(inside := list(_walk(match, held_out_too)), options))
            left_out += inside
        else:
            files.add(match)
    if left_out := [file for file in left_out if file not in files]:
        log.warning(
            "%s=%s: left out %d file(s) that don't look like data, such as %s; a glob takes any",
            key,
            path,
            len(left_out),
            min(left_out),
        )
    if not files:
        raise InputError(
            f"{key}={path} holds no file with the extension of a known format; "
            "name the files by a glob, or set data.format"
        )
    documents, tokens = list[Path](), list[Path]()
    for file in sorted(files, key=lambda file: unicodedata.normalize("NFC", str(file)).split("/")):
        if not file.is_file():
            raise InputError(f"{key}={path}: {file} is a pipe, a device or a broken link")
        (tokens if _holds_tokens(file, options) else documents).append(file)
    if documents and tokens:
        raise InputError(
            f"{key}={path} holds both documents ({documents[0]}) and tokens ({tokens[0]}), "
            "which may be the same data twice; name one kind by a glob or a prefix"
        )
    if tokens == [Path(f"{path}{BIN}").expanduser()] and options.format not in TOKEN_TYPES:
        return Found([], [tokens[0].with_suffix("")])  # a prefix, whose index is missing
    return Found(documents, list(dict.fromkeys(_token_file(file, options) for file in tokens)))


def splits_by_name(files: Sequence[Path]) -> tuple[dict[Path, str], list[Path]]:
    """The split of each validation or test file, and the files whose names are ambiguous.

    A file or folder is held out only if a sibling has the same name with a word for training in
    place of the word for its split, as `wiki.train.txt` has beside `wiki.test.txt`. Numbers and
    `FILLERS` are ignored, and a sibling's name may end at that word, as `train.txt` does beside
    `test_unseen.txt`. Of the names on a file's path, the outermost one that is held out decides.

    Without such a sibling, a name is ambiguous if the word for a split is all that it has, or all
    that it adds to a sibling's name. Every other file is for training.
    """
    if len(files) < 2:
        return {}, []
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
        return {}, []  # the shards of one split, which the path asks for
    return held_out, list(ambiguous)


def _walk(folder: Path, held_out_too: bool) -> Iterator[Path]:
    """Files at any depth, less those that systems, editors and `datasets` leave beside data."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} can't be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := (here := Path(parent)).resolve()) in seen:  # a link back to where we were
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        if "dataset_dict.json" in names:  # a `datasets.DatasetDict`, with a folder for each split
            names.remove("dataset_dict.json")
            usual = SPLIT_OF_WORD if held_out_too else ("train",)
            if "train" in folders and (others := [name for name in folders if name not in usual]):
                log.warning("%s: left out the split %s; name it by its folder", here, others[0])
                folders[:] = [name for name in folders if name in usual]
        if {"state.json", "dataset_info.json"} <= set(names):
            names = _saved_dataset_files(here / "state.json") or names
        yield from (here / name for name in names if not name.startswith("."))


def _saved_dataset_files(state: Path) -> list[str]:
    """The Arrow files that `save_to_disk` wrote. Others in its folder are caches of `map`."""
    try:
        return [file["filename"] for file in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _data_among(files: list[Path], options: ReadOptions) -> list[Path]:
    """Which of a folder's files to read."""
    files = [file for file in files if not _is_about_the_data(file)]
    if options.format == "auto":
        return [file for file in files if named_format(file) or _has_token_suffix(file)]
    if options.format in TOKEN_TYPES:
        unnamed = [file for file in files if not named_format(file)]
        return [file for file in files if _has_token_suffix(file)] or unnamed or files
    kinds = options.format, READ_ALIKE.get(options.format, options.format)
    return [file for file in files if named_format(file) in kinds] or files


def _is_about_the_data(file: Path) -> bool:
    stem = uncompressed_name(file).stem
    is_note = named_format(file) in ("text", None) and NOTES.fullmatch(stem) is not None
    return is_note or file.name.lower() in TABLES or stem.lower() in METADATA


def _has_token_suffix(file: Path) -> bool:
    if (suffix := file.suffix.lower()) in (META, PROMPTS):
        return beside(file.with_suffix(""), IDX).exists()
    return suffix in (BIN, IDX)


def _holds_tokens(file: Path, options: ReadOptions) -> bool:
    """A token type in `data.format` leaves files alone whose names say that they hold documents."""
    return _has_token_suffix(file) or (options.format in TOKEN_TYPES and not named_format(file))


def _token_file(file: Path, options: ReadOptions) -> TokenFile:
    if _has_token_suffix(file) and beside(prefix := file.with_suffix(""), IDX).exists():
        return prefix
    if file.suffix.lower() in (*COMPRESSED, ".npy", ".npz"):
        raise InputError(
            f"{file} is not a file of bare token ids, which are read in place; "
            "decompress it, or write the array with NumPy's `tofile`"
        )
    return inspect_raw_file(file.absolute(), options.format)


class _Name(NamedTuple):
    """The words of a file's or folder's name, around the last one that names a split."""

    folder: Path  # that it is in
    before: tuple[str, ...]
    split: str | None = None
    after: tuple[str, ...] = ()

    @classmethod
    def of(cls, folder: Path, text: str) -> "_Name":
        words = tuple(_words(text))
        for index in reversed(range(len(words))):
            if split := SPLIT_OF_WORD.get(words[index]):
                return cls(folder, words[:index], split, words[index + 1 :])
        return cls(folder, words)

    def has_training_sibling(self, names: "set[_Name]") -> bool:
        sibling = self._replace(split=TRAIN)
        return sibling in names or sibling._replace(after=()) in names

    def is_only_a_split(self, names: "set[_Name]") -> bool:
        others = self.before + self.after
        return not others or _Name(self.folder, others) in names


def _is_document(file: Path) -> bool:
    return bool(DOCUMENTS.fullmatch(uncompressed_name(file).suffix.lower()))


def _names(path: Path) -> Iterator[_Name]:
    for folder in reversed(path.parents[:-1]):
        yield _Name.of(folder.parent, folder.name)
    if not _is_document(path):
        file = uncompressed_name(path)
        ends_in_split = file.suffix[1:].lower() in SPLIT_OF_WORD  # as corpus.dev does
        yield _Name.of(path.parent, file.name if ends_in_split else file.stem)


def _words(text: str) -> Iterator[str]:
    for word in map(str.lower, _WORD_GAP.split(_SHARD.sub("", text))):
        if word and word not in FILLERS:
            yield joined[1] if (joined := _JOINED_FILLER.fullmatch(word)) else word
