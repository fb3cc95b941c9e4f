"""The configured data, tokenized and ready for any rank to read.

`prepare_corpus` runs once, before the ranks start, and makes a `Source` of each path:

    documents   -> groups -> a `Recipe` each -> an indexed data set in the cache -> a `Summary`
    token files -> checked against the tokenizer, and read in place              -> a `Summary`

The summaries add up to the fingerprint that a resume compares, so it depends on the tokens alone.
For example, `data.path=[books,web.bin] data.valid.wiki=wiki.txt`, where books/ has train.txt and
val.txt, gives two `sources`, the first with `splits["valid"]`, and `named["wiki"]`.
"""

import functools
import logging
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from rich.filesize import decimal

from runner.config.data import TOKEN_TYPES, DataConfig
from runner.data.indexed import IDX, DamagedTokensError, IndexedDataset, Skipped, beside, read_meta
from runner.data.preprocessing.cache import NotCachedError, digest
from runner.data.preprocessing.corpus_files import CorpusFiles, DocumentFile, Files
from runner.data.preprocessing.input_files import TEST, VALID
from runner.data.preprocessing.tokenizing import Recipe, lock_for_writing, tokenize
from runner.data.token_files import (
    RawFile,
    Source,
    Summary,
    TokenFile,
    data_path,
    open_tokens,
    summarize,
    token_stamp,
)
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


def prepare_corpus(
    data: DataConfig, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Corpus:
    """Tokenize what isn't yet. A `tokenizer` that came with weights replaces `data.tokenizer`."""
    return _Preparer(CorpusFiles(data), tokenizer, workers).corpus()


def prepare_prefix(
    data: DataConfig, prefix: Path, tokenizer: Tokenizer | None = None, workers: int | None = None
) -> Source:
    """Tokenize all of `data.path` into one indexed data set outside the cache."""
    training = (corpus_files := CorpusFiles(data)).training
    for files in training:
        if files.tokens:
            raise InputError(f"{files.name} is tokenized already; train on it as it is")
    name = ", ".join(files.name for files in training)
    inputs = [file for files in training for file in files.documents]
    if not any(file.start_digest for file in inputs):
        raise InputError(f"{name} holds no text")
    preparer = _Preparer(corpus_files, tokenizer, workers)
    skipped = functools.reduce(Skipped.then, (files.skipped for files in training))
    return preparer.tokenized(name, [(prefix, preparer.recipe(inputs))], skipped)


def is_prepared(data: DataConfig, tokenizer: Tokenizer | None = None) -> bool:
    """Whether `prepare_corpus` would be quick. This reads no data, but fetches the tokenizer."""
    only_builtin = not data.paths and not data.valid
    try:
        _Preparer(CorpusFiles(data, fills_cache=only_builtin), tokenizer).corpus()
    except NotCachedError:
        return False
    return True


def choose_tokenizer(data: DataConfig) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names."""
    return _named_tokenizer(CorpusFiles(data))


def tokenizer_of_job(
    data: DataConfig,
    tokenizer: Tokenizer | None,
    corpus: Corpus | None,
    generation: GenerationConfig,
) -> Tokenizer:
    """The corpus's tokenizer, or else the given or the configured one, with its model's settings.

    A model that is given a chat template, or learns conversations, stops at the end of a turn.
    """
    tokenizer = corpus.tokenizer if corpus else _Preparer(CorpusFiles(data), tokenizer).tokenizer
    if data.chat_template or (corpus and corpus.has_conversations):
        for token in (tokenizer.eod, *ChatTemplate(tokenizer).end_ids):
            generation = generation.also_ending_at(token)
    tokenizer.generation = generation
    return tokenizer


def begin_token_of(data: DataConfig, tokenizer: Tokenizer) -> int | None:
    """The token that generation puts before a prompt, if `data.bos` asks for it."""
    always_begins = leading_ids(tokenizer)[:1] == [tokenizer.bos]
    return tokenizer.bos if data.bos and always_begins else None


def check_named_fields(data: DataConfig, is_given: Callable[[str], bool]) -> None:
    """Refuse a given `data.*_field` that no record is read from. An inherited one may be unused."""
    files = CorpusFiles(data)
    named = {key: name for key, name in files.options.fields.changed.items() if is_given(key)}
    if named and data.provider is None:
        files.check_fields_are_read(named)


def _named_tokenizer(corpus_files: CorpusFiles) -> Tokenizer:
    if (name := corpus_files.data.tokenizer) == "char":
        parts = (part for files in corpus_files.training for part in files.with_splits)
        return char_tokenizer(set().union(*map(corpus_files.characters, parts)))
    return byte_tokenizer() if name == "byte" else load_tokenizer(name)


class _Preparer:
    """Turns `files` into sources, with the given tokenizer or else that of `data.tokenizer`."""

    def __init__(
        self, files: CorpusFiles, tokenizer: Tokenizer | None, workers: int | None = None
    ) -> None:
        data, tokenizer = files.data, tokenizer or _named_tokenizer(files)
        self.files, self.data, self.cache, self.workers = files, data, files.cache, workers
        self.tokenizer = with_chat_template(
            tokenizer, data.chat_template, data.chat_template_kwargs
        )
        self.begin_token = begin_token_of(data, self.tokenizer)
        self.chat = ChatOptions(data.chat_date or str(date.today()), tuple(data.chat_drop))

    def corpus(self) -> Corpus:
        training = self.files.training if self.data.provider is None else []
        named = {name: self.source(files) for name, files in self.files.held_out.items()}
        summaries = [source.summary for source in named.values()]
        summaries += [summary for source in named.values() for _, summary in source.parts]
        held_out = {(summary.tokens, summary.checksum) for summary in summaries if summary.tokens}
        sources = [self.source(files, held_out) for files in training]
        emptied = [source.name for source in sources if not source.parts]
        if emptied and (self.data.weights is not None or len(emptied) == len(sources)):
            raise InputError(
                f"data.valid holds out all of {emptied[0]}, which leaves it nothing to train on; "
                "data.split holds out a share of a path"
            )
        return Corpus(self.tokenizer, [source for source in sources if source.parts], named)

    def source(self, files: Files, held_out: Container[tuple[int, int]] = ()) -> Source:
        """Token files are left out if their length and checksum are in `held_out`."""
        name, tokens = files.name, [self.given(file) for file in files.tokens]
        characters = self.files.characters(files) if self.tokenizer.kind == "char" else set()
        if unknown := sorted(c for c in characters if self.tokenizer.token_id(c) is None):
            log.warning(
                "%s has %d character(s) that the tokenizer lacks, and reads as U+FFFD: %r",
                name,
                len(unknown),
                "".join(unknown[:20]),
            )
        if tokens:
            source = self.summarized(name, tokens, summarize)
        else:
            recipes = map(self.recipe, _groups(files.documents))
            entries = [(self.cache.prefix(recipe.key), recipe) for recipe in recipes]
            source = self.tokenized(name, entries, files.skipped)
        copies = [data_path(f) for f, s in source.parts if (s.tokens, s.checksum) in held_out]
        left_out = self.files.leave_out(name, list(dict.fromkeys(copies)))
        parts = [part for part in source.parts if data_path(part[0]) not in left_out]
        if parts and not any(summary.tokens for _, summary in parts):
            raise InputError(f"{name} holds no text")
        splits = {split: self.source(part) for split, part in files.splits.items()}
        return replace(source, parts=parts, splits=splits)

    def given(self, file: TokenFile) -> TokenFile:
        """One of the user's token files. Bare ids get the tokens that divide their documents."""
        meta = None if isinstance(file, RawFile) else IndexedDataset(file).meta
        if (holds := meta.holds if meta else "documents") != self.data.holds:
            raise InputError(
                f"{data_path(file)} holds {holds}, but this objective reads {self.data.holds}; "
                "give task=prepare and the run the same objective"
            )
        if not isinstance(file, RawFile):
            self.check_prepared(file)
            return file
        eod, bos = self.tokenizer.eod, self.tokenizer.bos
        return file._replace(end_token=eod, begin_token=None if bos == eod else bos)

    def check_prepared(self, prefix: Path) -> None:
        if (meta := IndexedDataset(prefix).meta) is None:
            return
        if meta.fingerprint != self.tokenizer.fingerprint:
            raise InputError(
                f"{prefix} was prepared with data.tokenizer={meta.tokenizer}, whose ids aren't "
                "those of this run's tokenizer; use that one, or prepare the data again"
            )
        if meta.chat_template not in ("", template_digest(self.tokenizer)):
            raise InputError(
                f"{prefix} was prepared with another chat template than this run's; set "
                "data.chat_template and its kwargs as they were then, or prepare the data again"
            )
        if meta.begins_documents != (self.begin_token is not None):
            log.warning(
                "%s was prepared with data.bos=%s and is read as it is; prepare it again to "
                "change that",
                prefix,
                str(meta.begins_documents).lower(),
            )

    def recipe(self, inputs: list[DocumentFile]) -> Recipe:
        options, name = self.files.options, self.data.tokenizer
        return Recipe(inputs, options, self.tokenizer, name, self.begin_token, self.chat)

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
        if self.files.options.skips_bad_records:
            skipped = functools.reduce(Skipped.then, (m.skipped for m in source.metas()), skipped)
        if skipped.count and prefixes and not source.summary.tokens:
            raise InputError(f"{name} holds no text, and {skipped}")
        if skipped.count:
            log.warning("%s: %s", name, skipped)
        if source.summary.prompt_tokens and (extra := sum(m.extra_records for m in source.metas())):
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
        self, name: str, files: Sequence[TokenFile], read: Callable[[TokenFile, Advance], Summary]
    ) -> Source:
        """Only a file whose stamp is new is read, and checked against its checksums."""
        files = [file.absolute() if isinstance(file, Path) else file for file in files]
        by_path = {data_path(file): file for file in files}
        stamps = {file: token_stamp(open_tokens(file)) for file in files}
        notes = {  # the same bytes have another summary as another type
            path: stamps[file] + ([] if isinstance(file, Path) else [TOKEN_TYPES.index(file.dtype)])
            for path, file in by_path.items()
        }
        found = self.cache.recall("summary", notes, lambda path, step: read(by_path[path], step))
        return Source(name, [(file, Summary(*found[data_path(file)])) for file in files], stamps)


def _summarize_own(prefix: TokenFile, advance: Advance) -> Summary:
    """An entry without checksums counts as damaged, since nothing tells whether it is whole."""
    assert isinstance(prefix, Path)
    if not ((meta := read_meta(prefix)) and meta.crc32):
        raise DamagedTokensError(data_path(prefix), prefix)
    return summarize(prefix, advance)


def _discard_if_damaged(prefix: Path) -> None:
    """It is checked again, as another process may have repaired it meanwhile."""
    with lock_for_writing(prefix):
        try:
            _summarize_own(prefix, lambda _: None)
        except InputError:
            beside(prefix, IDX).unlink(missing_ok=True)


def _groups(inputs: list[DocumentFile]) -> Iterator[list[DocumentFile]]:
    """Files that share a cache entry. Their hashes end the groups, so a new file changes one."""
    group = []
    for file in inputs:
        group.append(file)
        if len(inputs) <= FEW_FILES or int(file.digest, 16) % GROUP_BYTES < file.size:
            yield group
            group = []
    if group:
        yield group
