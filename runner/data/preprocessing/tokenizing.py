"""From documents to an indexed data set: streaming, in parallel, and the same bytes every time.

    one thread reads   files -> `TextChunk`s -> groups of about `BATCH` characters
    workers encode     a group -> tokens [n], ends [documents], prompt_edges [2 × prompts]
    the thread writes  each group, in order, to a hidden draft folder

The draft is synced every few seconds with the position in the input, so a killed job resumes from
there. At the end the index is written, and the files are moved to the prefix.

For example, with the byte tokenizer {"prompt": "ab", "completion": "c"} and {"text": "d"} become
tokens [97, 98, 99, 256, 100, 256], ends [4, 6] and prompt_edges [0, 2].
"""

import contextlib
import functools
import itertools
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from runner.data.indexed import (
    BIN,
    FORMAT_VERSION,
    FORMAT_WITH_HOLDS,
    IDX,
    META,
    OFFSET,
    PROMPTS,
    FileArray,
    IndexedDataset,
    Meta,
    OpenFile,
    Skipped,
    beside,
    crc32,
    token_type,
    write_index,
)
from runner.data.preprocessing.cache import digest, stamp
from runner.data.preprocessing.corpus_files import DocumentFile
from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.documents import TextChunk, bad_record, read_chunks
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.whole_records import EncodedRecord, RecordEncoder
from runner.errors import InputError, RunError
from runner.files import sync, write_atomically
from runner.process import usable_cores
from runner.progress import Advance
from runner.tokenizers.chat_encoder import ChatOptions
from runner.tokenizers.chat_template import TemplateError, template_digest
from runner.tokenizers.tokenizer import Ids, Tokenizer

log = logging.getLogger(__name__)

ENDS, STATE = ".ends", "state.json"  # files that only a draft has
RULES_VERSION = 2  # in the cache's keys; raise it when a file would give other tokens than before
BATCH = 1 << 18  # characters that a worker takes at a time
SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True)
class Recipe:
    """All that decides the bytes of a prepared data set."""

    inputs: Sequence[DocumentFile]
    options: ReadOptions
    tokenizer: Tokenizer
    tokenizer_name: str
    begin_token: int | None  # to put before each document
    chat: ChatOptions

    @functools.cached_property
    def key(self) -> str:
        inputs = [(file.digest, file.format) for file in self.inputs]
        rules: object = self.options.fields, RULES_VERSION, self.begin_token
        if self.options.skips_bad_records:
            rules = rules, "skip"
        if self.options.holds != "documents":
            rules = rules, self.options.holds
        chat = self.chat.cache_key(self.tokenizer)
        return digest([FORMAT_VERSION, inputs, rules, self.tokenizer.digest, *chat])

    @functools.cached_property
    def record_encoder(self) -> RecordEncoder:
        return RecordEncoder(self.options.fields, self.tokenizer, self.begin_token, self.chat)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.inputs)

    def is_made(self, prefix: Path) -> bool:
        try:
            meta = IndexedDataset(prefix).meta
        except InputError:
            return False
        return meta is not None and meta.recipe == self.key


def tokenize(recipe: Recipe, prefix: Path, workers: int | None, advance: Advance) -> None:
    """Write `prefix`, unless it is up to date. Bad input leaves nothing; a kill leaves a draft."""
    tokenizer = recipe.tokenizer
    meta = Meta(
        format=FORMAT_VERSION if recipe.options.holds == "documents" else FORMAT_WITH_HOLDS,
        holds=recipe.options.holds,
        recipe=recipe.key,
        tokenizer=recipe.tokenizer_name,
        fingerprint=tokenizer.fingerprint,
        characters=tokenizer.decode(range(tokenizer.eod)) if tokenizer.kind == "char" else "",
        begins_documents=recipe.begin_token is not None,
    )
    with lock_for_writing(prefix) as folder:
        if recipe.is_made(prefix):
            return
        try:
            dtype = token_type(tokenizer.vocab_size)
            with contextlib.closing(IndexedWriter(folder, meta, dtype)) as writer:
                _fill(writer, recipe, workers or usable_cores(), advance)
                writer.publish(prefix)
        except InputError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        except OSError as error:
            raise RunError(
                f"writing tokens to {prefix.parent} failed ({error.strerror}). "
                "Once that is fixed, the same command resumes where this one stopped"
            ) from error
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def lock_for_writing(prefix: Path) -> Iterator[Path]:
    """Wait until no other process writes `prefix`, and yield the folder for its draft."""
    path, folder = (prefix.with_name(f".{prefix.name}.{end}") for end in ("lock", "draft"))
    lock = filelock.FileLock(path)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("waiting for another process that is tokenizing the same data")
            lock.acquire()
    except OSError as error:
        raise InputError(
            f"tokens can't be written to {prefix.parent} ({error.strerror}); "
            "choose another place with data.cache_dir, or with prepare.out"
        ) from error
    try:
        yield folder
    finally:
        path.unlink(missing_ok=True)  # filelock tries again when it finds its file deleted
        lock.release()


class _InputPosition(NamedTuple):
    """How far the input is read: the number of a file, and a count of its chunks."""

    file: int = 0
    chunks: int = 0


class _Encoded(NamedTuple):
    """Some tokens, and where among them documents end and prompts start and stop."""

    tokens: NDArray[Any]
    ends: NDArray[np.int64]
    prompt_edges: NDArray[np.int64]
    chat_template: str  # as in `Meta`
    skipped: list[str]  # the fault of each bad record
    extra_records: int  # as in `Meta`


class _ChunkGroup(NamedTuple):
    chunks: list[TextChunk]
    place: _InputPosition  # after its last chunk
    bytes_read: int


class _DraftState(BaseModel):
    recipe: str
    place: _InputPosition = _InputPosition()
    sizes: dict[str, int] = {}  # of the files, by name
    # These three are as in `Meta`.
    chat_template: str = ""
    skipped: Skipped = Skipped()
    extra_records: int = 0


class IndexedWriter:
    """Appends to a draft's three files, and records their sizes at each save, to resume there."""

    def __init__(self, folder: Path, meta: Meta, dtype: np.dtype[Any]) -> None:
        self.folder, self.meta, self.dtype = folder, meta, dtype
        folder.mkdir(exist_ok=True)
        self.files = {name: (folder / name).open("ab") for name in (BIN, ENDS, PROMPTS)}
        self.state = self._usable_state() or _DraftState(recipe=meta.recipe)
        for name, file in self.files.items():
            file.seek(file.truncate(self.state.sizes.get(name, 0)))

    @property
    def tokens(self) -> int:
        return self.files[BIN].tell() // self.dtype.itemsize

    def append(self, encoded: _Encoded, place: _InputPosition) -> None:
        self.files[ENDS].write((encoded.ends + self.tokens).astype(OFFSET).tobytes())
        self.files[PROMPTS].write((encoded.prompt_edges + self.tokens).astype(OFFSET).tobytes())
        self.files[BIN].write(encoded.tokens.astype(self.dtype, copy=False).tobytes())
        state = self.state
        state.place, state.chat_template = place, encoded.chat_template or state.chat_template
        state.skipped = state.skipped.then(Skipped.of(encoded.skipped))
        state.extra_records += encoded.extra_records

    def save(self) -> None:
        """Make all that was appended safe from a crash."""
        for name, file in self.files.items():
            file.flush()
            os.fsync(file.fileno())
            self.state.sizes[name] = file.tell()
        write_atomically(self.folder / STATE, self.state.model_dump_json())

    def publish(self, prefix: Path) -> None:
        """Move the files to `prefix`. No reader opens them without the index, so that is last."""
        self.save()
        write_index(self.folder / IDX, FileArray(OpenFile(self.folder / ENDS), OFFSET), self.dtype)
        sync(self.folder / IDX)
        meta, state = self.meta, self.state
        meta.tokens, meta.prompts = self.tokens, state.sizes[PROMPTS] // (2 * OFFSET.itemsize)
        meta.chat_template, meta.skipped = state.chat_template, state.skipped
        meta.extra_records = state.extra_records
        suffixes = (BIN, PROMPTS, IDX) if meta.prompts else (BIN, IDX)
        meta.crc32 = {suffix: crc32(self.folder / suffix) for suffix in suffixes}
        write_atomically(self.folder / META, meta.model_dump_json(indent=2) + "\n")
        for suffix in (IDX, PROMPTS):
            beside(prefix, suffix).unlink(missing_ok=True)
        for suffix in (META, *suffixes):
            (self.folder / suffix).replace(beside(prefix, suffix))
        sync(prefix.parent)

    def close(self) -> None:
        for file in self.files.values():
            with contextlib.suppress(OSError):  # only unsaved bytes can fail to be flushed
                file.close()

    def _usable_state(self) -> _DraftState | None:
        with contextlib.suppress(OSError, ValidationError):
            state = _DraftState.model_validate_json((self.folder / STATE).read_bytes())
            whole = all(file.tell() >= state.sizes[name] for name, file in self.files.items())
            if whole and state.recipe == self.meta.recipe:
                return state
        (self.folder / STATE).unlink(missing_ok=True)
        return None


def _fill(writer: IndexedWriter, recipe: Recipe, workers: int, advance: Advance) -> None:
    if writer.tokens:
        log.info("resuming after the %s tokens that an earlier run wrote", f"{writer.tokens:,}")
    saved, done = time.monotonic(), 0
    for batch, encoded in _in_parallel(recipe, _batches(recipe, writer.state.place), workers):
        writer.append(encoded, batch.place)
        advance(batch.bytes_read - done)
        done = batch.bytes_read
        if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            writer.save()
            saved = time.monotonic()
    for file in recipe.inputs:
        if stamp(file.path) != file.stamp:
            raise InputError(f"{file.path} changed while it was read; try again once it is whole")


def _batches(recipe: Recipe, start: _InputPosition) -> Iterator[_ChunkGroup]:
    chunks, size = [], 0
    before = sum(file.size for file in recipe.inputs[: start.file])
    has_template = recipe.tokenizer.has_chat_template
    for number, source in enumerate(recipe.inputs[start.file :], start.file):
        with opened(source.path) as file:
            found = read_chunks(file, source.path, source.format, recipe.options, has_template)
            skipped = start.chunks if number == start.file else 0
            for count, chunk in itertools.islice(enumerate(found, 1), skipped, None):
                chunks.append(chunk)
                size += len(chunk.text) + 64  # a short chunk costs more than its text
                if size >= BATCH:
                    read = source.size if file.closed else file.tell()
                    yield _ChunkGroup(chunks, _InputPosition(number, count), before + read)
                    chunks, size = [], 0
        before += source.size
    yield _ChunkGroup(chunks, _InputPosition(len(recipe.inputs)), before)


def _in_parallel(
    recipe: Recipe, batches: Iterator[_ChunkGroup], workers: int
) -> Iterator[tuple[_ChunkGroup, _Encoded]]:
    """Encode `batches` in order, reading only a little ahead. The tokenizer releases the GIL."""
    pending: deque[tuple[_ChunkGroup, Future[_Encoded]]] = deque()
    with _without_tokenizer_threads(), ThreadPoolExecutor(workers) as pool:
        for batch in batches:
            pending.append((batch, pool.submit(_encode, recipe, batch.chunks)))
            if len(pending) > 2 * workers:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


@contextlib.contextmanager
def _without_tokenizer_threads() -> Iterator[None]:
    """The library's own thread pool would take every core, whatever `prepare.workers` says."""
    name = "TOKENIZERS_PARALLELISM"
    before, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


def _encode(recipe: Recipe, chunks: list[TextChunk]) -> _Encoded:
    tokenizer, begin = recipe.tokenizer, recipe.begin_token
    end = np.array([tokenizer.eod], np.int32)
    parts: list[Ids] = [end[:0]]
    ends, edges, count = list[int](), list[int](), 0
    skipped, template, extra_records = list[str](), "", 0
    texts = [c.context + c.text for c in chunks if not c.whole_record_at and not c.fault]
    encodings = iter(tokenizer.encode_batch(texts))
    for chunk in chunks:
        if chunk.fault:
            skipped.append(chunk.fault)
            continue
        if chunk.whole_record_at:  # its encoder decides on the begin and end tokens
            record = _encode_whole(recipe, chunk, skipped)
            if record.is_chat:
                template = template or template_digest(tokenizer)
            extra_records += record.extra_records
            for ids, learned in record.documents:
                parts.append(ids)
                unlearned = np.flatnonzero(np.diff(np.concatenate([[True], learned, [True]])))
                edges += (count + unlearned).tolist()
                ends.append(count := count + len(ids))
            continue
        ids = _without_context(tokenizer, chunk, next(encodings))
        in_prompt = _prompt_tokens(tokenizer, chunk, ids)
        if begin is not None and not chunk.context and ids[:1].tolist() != [begin]:
            ids, in_prompt = np.concatenate([[begin], ids]), in_prompt + 1
        if chunk.prompt_length:
            edges += [count, count + in_prompt]
        parts.append(ids)
        count += len(ids)
        if chunk.is_last:
            is_prompt = chunk.prompt_length == len(chunk.text)
            if is_prompt or ids[-1:].tolist() != [tokenizer.eod]:
                parts.append(end)
                count += 1
            ends.append(count)
    arrays = np.concatenate(parts), np.array(ends, np.int64), np.array(edges, np.int64)
    return _Encoded(*arrays, template, skipped, extra_records)


def _encode_whole(recipe: Recipe, chunk: TextChunk, skipped: list[str]) -> EncodedRecord:
    """A record that may be skipped has no documents, and its fault is added to `skipped`."""
    try:
        return recipe.record_encoder.encode(chunk.text)
    except TemplateError as error:
        raise InputError(f"{chunk.whole_record_at}: {error}") from error
    except InputError as error:
        skipped.append(bad_record(f"{chunk.whole_record_at}: {error}", recipe.options).fault)
        return EncodedRecord([], is_chat=False)


def _without_context(tokenizer: Tokenizer, chunk: TextChunk, ids: Ids) -> Ids:
    """Many tokenizers treat a text's start specially, so a chunk is encoded after its context."""
    if not chunk.context:
        return ids
    (context,) = tokenizer.encode_batch([chunk.context])
    if np.array_equal(ids[: len(context)], context):
        return ids[len(context) :]
    return tokenizer.encode_batch([chunk.text])[0]  # a token spans the cut


def _prompt_tokens(tokenizer: Tokenizer, chunk: TextChunk, ids: Ids) -> int:
    """How many of the chunk's `ids` are the prompt's. A token that spans the boundary is not."""
    if chunk.prompt_length in (0, len(chunk.text)):
        return len(ids) if chunk.prompt_length else 0
    prompt = chunk._replace(text=chunk.text[: chunk.prompt_length])
    (with_context,) = tokenizer.encode_batch([prompt.context + prompt.text])
    alone = _without_context(tokenizer, prompt, with_context)[: len(ids)]
    return int(np.append(alone != ids[: len(alone)], True).argmax())
