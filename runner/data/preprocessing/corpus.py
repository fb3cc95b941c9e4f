"""The configured data, tokenized and ready for any rank to read."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from runner.config.data import DataConfig
from runner.data.indexed import BIN, IDX, IndexedDataset, beside
from runner.data.preprocessing.builtin import builtin_file
from runner.data.preprocessing.cache import Cache, NotCachedError, digest, stamp
from runner.data.preprocessing.documents import Fields, opened, read_chunks
from runner.data.preprocessing.input_files import Found, find
from runner.data.preprocessing.summary import Summary, summarize
from runner.data.preprocessing.tokenizing import Input, Recipe, tokenize
from runner.data.tokenizers.tokenizer import (
    Tokenizer,
    byte_tokenizer,
    char_tokenizer,
    load_tokenizer,
)
from runner.errors import InputError
from runner.progress import Advance, showing_progress

log = logging.getLogger(__name__)

# Of up to this many files, each is cached on its own. More are cached in groups of about this size.
FEW_FILES, GROUP_BYTES = 100, 64 << 20


@dataclass(frozen=True)
class Source:
    """The tokens behind one path of the config, as indexed data sets in order."""

    name: str  # as in `data.path=books`
    parts: Sequence[tuple[Path, Summary]]

    @property
    def summary(self) -> Summary:
        return functools.reduce(Summary.then, (summary for _, summary in self.parts))


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    sources: Sequence[Source]  # none with a `data.provider`
    named: dict[str, Source]

    @property
    def fingerprint(self) -> str:
        """Of the training data's content, wherever its files are and whatever their format."""
        summaries = (source.summary for source in self.sources)
        return digest([(s.tokens, s.checksum, s.prompt_tokens) for s in summaries])[:16]


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    return _Preparer(data, Cache.of(data)).choose_tokenizer()


def prepare_corpus(
    data: DataConfig, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Corpus:
    """Tokenize what isn't yet. A `tokenizer` that came with weights replaces `data.tokenizer`."""
    return _Preparer(data, Cache.of(data), workers).corpus(tokenizer)


def is_prepared(data: DataConfig, tokenizer: Tokenizer | None = None) -> bool:
    """Whether `prepare_corpus` would be quick. This reads no data, but fetches the tokenizer."""
    only_builtin = not data.paths and not data.valid
    try:
        _Preparer(data, Cache.of(data, fills=only_builtin)).corpus(tokenizer)
    except NotCachedError:
        return False
    return True


def prepare_prefix(
    data: DataConfig, prefix: Path, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Source:
    """Tokenize all of `data.path` into one indexed data set outside the cache."""
    preparer = _Preparer(data, Cache.of(data), workers)
    for name, found in preparer.training:
        if found.prefixes:
            raise InputError(f"{name} is tokenized already; train on it as it is")
    tokenizer = tokenizer or preparer.choose_tokenizer()
    inputs = preparer.inputs([file for _, found in preparer.training for file in found.documents])
    name = ", ".join(name for name, _ in preparer.training)
    recipe = Recipe(inputs, preparer.fields, tokenizer, data.tokenizer)
    if not recipe.is_made(prefix) and not any(preparer.has_text(file.path) for file in inputs):
        raise InputError(f"{name} holds no text")
    preparer.make(name, {prefix: recipe})
    return preparer.summarized(name, [prefix])


class _Preparer:
    def __init__(self, data: DataConfig, cache: Cache, workers: int | None = None) -> None:
        self.data, self.cache, self.workers, self.fields = data, cache, workers, Fields.of(data)

    @functools.cached_property
    def training(self) -> list[tuple[str, Found]]:
        if not self.data.paths:
            return [("the built-in text", Found([builtin_file(self.cache, self.fields)], []))]
        return [(f"data.path={path}", find("data.path", path)) for path in self.data.paths]

    def choose_tokenizer(self) -> Tokenizer:
        if self.data.tokenizer == "char":
            return char_tokenizer(c for _, found in self.training for c in self.characters(found))
        if self.data.tokenizer == "byte":
            return byte_tokenizer()
        return load_tokenizer(self.data.tokenizer)

    def corpus(self, tokenizer: Tokenizer | None) -> Corpus:
        tokenizer = tokenizer or self.choose_tokenizer()
        training = self.training if self.data.provider is None else []
        sources, named = [self.source(name, found, tokenizer) for name, found in training], {}
        for name, path in self.data.valid.items():
            key = f"data.valid.{name}"
            named[name] = self.source(f"{key}={path}", find(key, path), tokenizer)
        return Corpus(tokenizer, sources, named)

    def source(self, name: str, found: Found, tokenizer: Tokenizer) -> Source:
        for prefix in found.prefixes:
            if (meta := IndexedDataset(prefix).meta) and meta.fingerprint != tokenizer.fingerprint:
                raise InputError(
                    f"{prefix} was prepared with data.tokenizer={meta.tokenizer}, whose ids aren't "
                    "those of this run's tokenizer; use that one, or prepare the data again"
                )
        if tokenizer.kind == "char" and (
            unknown := sorted(c for c in self.characters(found) if tokenizer.token_id(c) is None)
        ):
            log.warning(
                "%s has %d character(s) that the tokenizer lacks, and reads as U+FFFD: %r",
                *(name, len(unknown), "".join(unknown[:20])),
            )
        groups = _groups(self.inputs(found.documents))
        recipes = [Recipe(group, self.fields, tokenizer, self.data.tokenizer) for group in groups]
        prefixes = [self.cache.prefix(recipe.key) for recipe in recipes]
        self.make(name, dict(zip(prefixes, recipes, strict=True)))
        source = self.summarized(name, prefixes or found.prefixes)
        if not source.summary.tokens:
            raise InputError(f"{name} holds no text")
        return source

    def make(self, name: str, recipes: dict[Path, Recipe]) -> None:
        missing = {prefix: r for prefix, r in recipes.items() if not r.is_made(prefix)}
        if not missing:
            return
        if not self.cache.fills:
            raise NotCachedError
        size = sum(recipe.size for recipe in missing.values())
        log.info("tokenizing %s (%s)", name, decimal(size))
        with showing_progress("tokenizing", size, in_bytes=True) as advance:
            for prefix, recipe in missing.items():
                tokenize(recipe, prefix, self.workers, advance)

    def summarized(self, name: str, prefixes: list[Path]) -> Source:
        stamps = {prefix: stamp(beside(prefix, BIN), beside(prefix, IDX)) for prefix in prefixes}
        found = self.cache.recall("summary", stamps, summarize)
        return Source(name, [(prefix.absolute(), Summary(*found[prefix])) for prefix in prefixes])

    def inputs(self, files: list[Path]) -> list[Input]:
        def hash_content(path: Path, advance: Advance) -> str:
            self.has_text(path)  # most faults show in the first record, and need no long wait
            content = hashlib.sha256()
            with opened(path) as file:
                while block := file.read(1 << 20):
                    content.update(block)
                    advance(len(block))
            return content.hexdigest()

        stamps = {file: stamp(file) for file in files}
        digests = self.cache.recall("digest", stamps, hash_content)
        return [Input(file, digests[file], stamps[file]) for file in files]

    def has_text(self, path: Path) -> bool:
        with opened(path) as file:
            return next(read_chunks(file, path, self.fields), None) is not None

    def characters(self, found: Found) -> set[str]:
        def collect(path: Path, advance: Advance) -> str:
            seen: set[str] = set()
            with opened(path) as file:
                for chunk in read_chunks(file, path, self.fields):
                    seen.update(chunk.text)
            advance(stamps[path][0])
            return "".join(sorted(seen))

        stamps = {file: stamp(file) for file in found.documents}
        texts = list(self.cache.recall(["characters", self.fields], stamps, collect).values())
        for prefix in found.prefixes:
            if (meta := IndexedDataset(prefix).meta) is None:
                raise InputError(
                    f"data.tokenizer=char takes its vocabulary from text, but {prefix} holds ids "
                    "alone; name the tokenizer that made them"
                )
            texts.append(meta.characters)
        return set().union(*texts)


def _groups(inputs: list[Input]) -> Iterator[list[Input]]:
    """A file's own content decides whether it ends a group, so a new file disturbs only one."""
    group = []
    for file in inputs:
        group.append(file)
        if len(inputs) <= FEW_FILES or int(file.digest, 16) % GROUP_BYTES < file.stamp[0]:
            yield group
            group = []
    if group:
        yield group
