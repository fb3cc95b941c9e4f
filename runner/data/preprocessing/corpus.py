"""The configured data, tokenized and ready for any rank to read."""

import functools
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from rich.filesize import decimal

from runner.config.data import TOKEN_TYPES, DataConfig
from runner.data.indexed import IDX, DamagedTokensError, IndexedDataset, Skipped, beside, read_meta
from runner.data.preprocessing.cache import (
    NotCachedError,
    TokenCache,
    digest,
    stamp,
)
from runner.data.preprocessing.corpus_files import CorpusFiles, Files, Input
from runner.data.preprocessing.input_files import TEST, VALID
from runner.data.preprocessing.tokenizing import Recipe, lock_for_writing, tokenize
from runner.data.token_files import RawFile, Source, Summary, TokenFile, data_path, summarize
from runner.errors import InputError
from runner.progress import Advance, showing_progress
from runner.tokenizers.chat_encoder import ChatOptions
from runner.tokenizers.chat_template import ChatTemplate, template_digest, with_chat_template
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.tokenizer import (
    Tokenizer,
    byte_tokenizer,
    char_tokenizer,
    leading_ids,
    load_tokenizer,
)

log = logging.getLogger(__name__)

# Of up to this many files, each is cached on its own. More are cached in groups of about this size.
FEW_FILES, GROUP_BYTES = 100, 64 << 20


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    sources: Sequence[Source]  # none with a `data.provider`
    named: dict[str, Source]

    @property
    def has_conversations(self) -> bool:
        return any(source.has_conversations for source in self.sources)

    @property
    def has_prompts(self) -> bool:
        """Whether there are conversations or completions to train on."""
        return any(source.summary.prompt_tokens for source in self.sources)

    @property
    def every_source(self) -> list[Source]:
        """Those for training, their own held-out splits, and those of `data.valid`."""
        splits = (split for source in self.sources for split in source.splits.values())
        return [*self.sources, *splits, *self.named.values()]

    def packing(self, data: DataConfig) -> str:
        """`data.packing`, or its default for this data."""
        return data.packing or ("records" if self.has_prompts else "stream")

    @property
    def fingerprint(self) -> str:
        """A digest of the training tokens."""
        return digest([source.identity for source in self.sources])[:16]

    @property
    def valid_fingerprints(self) -> dict[str, str]:
        """A digest of each held-out set that has files of its own, by what messages call it."""
        facts: dict[str, object] = {f"data.valid.{n}": s.identity for n, s in self.named.items()}
        for split in (VALID, TEST):
            facts[f"the {split} split of data.path"] = [
                (number, source.splits[split].identity)
                for number, source in enumerate(self.sources)
                if split in source.splits
            ]
        return {name: digest(fact)[:16] for name, fact in facts.items()}


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    return _Preparer(data, TokenCache.of(data)).choose_tokenizer()


def tokenizer_of_job(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    corpus: Corpus | None,
    generation: GenerationConfig,
) -> Tokenizer:
    """The corpus's tokenizer, or else the given or the configured one, with its model's settings.

    A model that is given a chat template, or learns conversations, stops at the end of a turn.
    """
    if corpus is None:
        corpus = Corpus(_Preparer(data, TokenCache.of(data)).with_template(tokenizer), [], {})
    tokenizer = corpus.tokenizer
    if data.chat_template or corpus.has_conversations:
        for token in (tokenizer.eod, *ChatTemplate(tokenizer).end_ids):
            generation = generation.also_ending_at(token)
    tokenizer.generation = generation
    return tokenizer


def prepare_corpus(
    data: DataConfig, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Corpus:
    """Tokenize what isn't yet. A `tokenizer` that came with weights replaces `data.tokenizer`."""
    return _Preparer(data, TokenCache.of(data), workers).corpus(tokenizer)


def is_prepared(data: DataConfig, tokenizer: Tokenizer | None = None) -> bool:
    """Whether `prepare_corpus` would be quick. This reads no data, but fetches the tokenizer."""
    only_builtin = not data.paths and not data.valid
    try:
        _Preparer(data, TokenCache.of(data, fills=only_builtin)).corpus(tokenizer)
    except NotCachedError:
        return False
    return True


def begin_token_of(data: DataConfig, tokenizer: Tokenizer) -> int | None:
    """The token that generation puts before a prompt, if `data.bos` asks for it."""
    always_begins = leading_ids(tokenizer)[:1] == [tokenizer.bos]
    return tokenizer.bos if data.bos and always_begins else None


def check_named_fields(data: DataConfig, is_given: Callable[[str], bool]) -> None:
    """Refuse a given `data.*_field` that no record is read from. An inherited one may be unused."""
    files = CorpusFiles(data, TokenCache.of(data))
    named = {key: name for key, name in files.options.fields.changed.items() if is_given(key)}
    if named and data.provider is None:
        files.check_fields_are_read(named)


def prepare_prefix(
    data: DataConfig, prefix: Path, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Source:
    """Tokenize all of `data.path` into one indexed data set outside the cache."""
    preparer = _Preparer(data, TokenCache.of(data), workers)
    for files in preparer.files.training:
        if files.tokens:
            raise InputError(f"{files.name} is tokenized already; train on it as it is")
    name = ", ".join(files.name for files in preparer.files.training)
    inputs = [file for files in preparer.files.training for file in files.documents]
    if not any(file.start_digest for file in inputs):
        raise InputError(f"{name} holds no text")
    (recipe,) = preparer.recipes([inputs], preparer.with_template(tokenizer))
    bad_files = (files.skipped for files in preparer.files.training)
    return preparer.tokenized(name, [(prefix, recipe)], functools.reduce(Skipped.then, bad_files))


class _Preparer:
    def __init__(self, data: DataConfig, cache: TokenCache, workers: int | None = None) -> None:
        self.data, self.cache, self.workers = data, cache, workers
        self.files = CorpusFiles(data, cache)

    def choose_tokenizer(self) -> Tokenizer:
        if self.data.tokenizer == "char":
            parts = (part for files in self.files.training for part in files.with_splits)
            return char_tokenizer(set().union(*map(self.files.characters, parts)))
        if self.data.tokenizer == "byte":
            return byte_tokenizer()
        return load_tokenizer(self.data.tokenizer)

    def with_template(self, tokenizer: Tokenizer | None) -> Tokenizer:
        name, variables = self.data.chat_template, self.data.chat_template_kwargs
        return with_chat_template(tokenizer or self.choose_tokenizer(), name, variables)

    def corpus(self, tokenizer: Tokenizer | None) -> Corpus:
        tokenizer = self.with_template(tokenizer)
        training = self.files.training if self.data.provider is None else []
        named = {name: self.source(files, tokenizer) for name, files in self.files.held_out.items()}
        summaries = [source.summary for source in named.values()]
        summaries += [summary for source in named.values() for _, summary in source.parts]
        held_out = {(summary.tokens, summary.checksum) for summary in summaries if summary.tokens}
        sources = [self.source(files, tokenizer, held_out) for files in training]
        emptied = [source.name for source in sources if not source.parts]
        if emptied and (self.data.weights is not None or len(emptied) == len(sources)):
            raise InputError(
                f"data.valid holds out all of {emptied[0]}, which leaves it nothing to train on; "
                "data.split holds out a share of a path"
            )
        return Corpus(tokenizer, [source for source in sources if source.parts], named)

    def source(
        self, files: Files, tokenizer: Tokenizer, held_out: Container[tuple[int, int]] = ()
    ) -> Source:
        """Token files are left out if their length and checksum are in `held_out`."""
        name, begin_token = files.name, begin_token_of(self.data, tokenizer)
        for prefix in (file for file in files.tokens if isinstance(file, Path)):
            self.check_prepared(prefix, tokenizer, begin_token)
        if tokenizer.kind == "char" and (
            unknown := sorted(
                c for c in self.files.characters(files) if tokenizer.token_id(c) is None
            )
        ):
            log.warning(
                "%s has %d character(s) that the tokenizer lacks, and reads as U+FFFD: %r",
                name,
                len(unknown),
                "".join(unknown[:20]),
            )
        recipes = self.recipes(_groups(files.documents), tokenizer)
        eod, bos = tokenizer.eod, None if tokenizer.bos == tokenizer.eod else tokenizer.bos
        given = [
            file._replace(end_token=eod, begin_token=bos) if isinstance(file, RawFile) else file
            for file in files.tokens
        ]
        entries = [(self.cache.prefix(recipe.key), recipe) for recipe in recipes]
        source = (
            self.summarized(name, given) if given else self.tokenized(name, entries, files.skipped)
        )
        is_held_out = {data_path(f): (s.tokens, s.checksum) in held_out for f, s in source.parts}
        kept = self.files.hold_out(name, is_held_out)
        parts = [(file, summary) for file, summary in source.parts if data_path(file) in kept]
        if parts and not any(summary.tokens for _, summary in parts):
            raise InputError(f"{name} holds no text")
        splits = {split: self.source(part, tokenizer) for split, part in files.splits.items()}
        return replace(source, parts=parts, splits=splits)

    def check_prepared(self, prefix: Path, tokenizer: Tokenizer, begin_token: int | None) -> None:
        if (meta := IndexedDataset(prefix).meta) is None:
            return
        if meta.fingerprint != tokenizer.fingerprint:
            raise InputError(
                f"{prefix} was prepared with data.tokenizer={meta.tokenizer}, whose ids aren't "
                "those of this run's tokenizer; use that one, or prepare the data again"
            )
        if meta.chat_template not in ("", template_digest(tokenizer)):
            raise InputError(
                f"{prefix} was prepared with another chat template than this run's; set "
                "data.chat_template and its kwargs as they were then, or prepare the data again"
            )
        if meta.begins_documents != (begin_token is not None):
            log.warning(
                "%s was prepared with data.bos=%s and is read as it is; prepare it again to "
                "change that",
                prefix,
                str(meta.begins_documents).lower(),
            )

    def recipes(self, groups: Iterable[list[Input]], tokenizer: Tokenizer) -> list[Recipe]:
        name, begin_token = self.data.tokenizer, begin_token_of(self.data, tokenizer)
        options = self.files.options
        chat = ChatOptions(self.data.chat_date or str(date.today()), tuple(self.data.chat_drop))
        return [Recipe(group, options, tokenizer, name, begin_token, chat) for group in groups]

    def tokenized(
        self, name: str, recipes: Sequence[tuple[Path, Recipe]], skipped: Skipped
    ) -> Source:
        """Make each prefix that is missing or damaged, and report the bad records."""
        prefixes, repaired = [prefix.absolute() for prefix, _ in recipes], set[Path]()
        while True:
            self.make(name, dict(recipes))
            try:
                source = self.summarized(name, prefixes, _summarize_own)
                break
            except DamagedTokensError as error:
                if error.prefix in repaired:
                    raise
                log.info("%s fails its check, and is made again", error.path)
                repaired.add(error.prefix)
                _discard_if_damaged(error.prefix)
        for meta in map(read_meta, prefixes) if self.files.options.skips_bad_records else ():
            skipped = skipped.then(meta.skipped) if meta else skipped
        if skipped.count and prefixes and not source.summary.tokens:
            raise InputError(f"{name} holds no text, and {skipped}")
        if skipped.count:
            log.warning("%s: %s", name, skipped)
        metas = map(read_meta, prefixes) if prefixes and source.summary.prompt_tokens else ()
        if extra := sum(meta.extra_records for meta in metas if meta):
            log.info(
                "%s: %s records became %s, as the chat template rewrites earlier turns; each "
                "repeats its conversation's history, and learns only the later turns",
                name,
                f"{source.summary.documents - extra:,}",
                f"{source.summary.documents:,}",
            )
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

    def summarized(
        self,
        name: str,
        files: Sequence[TokenFile],
        compute: Callable[[TokenFile, Advance], Summary] | None = None,
    ) -> Source:
        """Only a file whose stamp is new is read, and checked against its checksums."""
        files = [file.absolute() if isinstance(file, Path) else file for file in files]
        by_path, stamps = {data_path(file): file for file in files}, {f: _stamp(f) for f in files}
        notes = {
            path: stamps[file] + ([] if isinstance(file, Path) else [TOKEN_TYPES.index(file.dtype)])
            for path, file in by_path.items()
        }
        read = compute or summarize
        found = self.cache.recall("summary", notes, lambda path, step: read(by_path[path], step))
        return Source(name, [(file, Summary(*found[data_path(file)])) for file in files], stamps)


def _stamp(file: TokenFile) -> list[int]:
    if isinstance(file, RawFile):
        return stamp(file.path)
    return stamp(*(part.path for part in IndexedDataset(file).files))


def _summarize_own(prefix: TokenFile, advance: Advance) -> Summary:
    assert isinstance(prefix, Path)
    _check_has_checksums(prefix)
    return summarize(prefix, advance)


def _check_has_checksums(prefix: Path) -> None:
    """Nothing else would tell whether an entry with a new stamp is whole."""
    if not ((meta := read_meta(prefix)) and meta.crc32):
        raise DamagedTokensError(data_path(prefix), prefix)


def _discard_if_damaged(prefix: Path) -> None:
    """It is checked again, as another process may have repaired it meanwhile."""
    with lock_for_writing(prefix):
        try:
            _check_has_checksums(prefix)
            IndexedDataset(prefix).check_content()
        except InputError:
            beside(prefix, IDX).unlink(missing_ok=True)


def _groups(inputs: list[Input]) -> Iterator[list[Input]]:
    """Files that share a cache entry. Their hashes end the groups, so a new file changes one."""
    group = []
    for file in inputs:
        group.append(file)
        if len(inputs) <= FEW_FILES or int(file.digest, 16) % GROUP_BYTES < file.size:
            yield group
            group = []
    if group:
        yield group
