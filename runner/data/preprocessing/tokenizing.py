"""From documents to an indexed data set: streaming, in parallel, and the same bytes every time."""

import contextlib
import functools
import itertools
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.indexed import FORMAT_VERSION, IndexedDataset, Meta, token_type
from runner.data.preprocessing.cache import digest, stamp
from runner.data.preprocessing.decoding import opened
from runner.data.preprocessing.documents import TextChunk, bad_record, read_chunks
from runner.data.preprocessing.fields import Fields
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.indexed_writer import (
    Encoded,
    IndexedWriter,
    InputPosition,
    lock_for_writing,
)
from runner.data.preprocessing.scanning import Input
from runner.errors import InputError, RunError
from runner.progress import Advance
from runner.tokenizers.chat_encoder import ChatEncoder, ChatOptions
from runner.tokenizers.chat_template import TemplateError, template_digest
from runner.tokenizers.messages import Conversation
from runner.tokenizers.tokenizer import Ids, Tokenizer

log = logging.getLogger(__name__)

BATCH = 1 << 18  # characters that a worker takes at a time
SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True)
class Recipe:
    """All that decides the bytes of a prepared data set."""

    inputs: Sequence[Input]
    options: ReadOptions
    tokenizer: Tokenizer
    tokenizer_name: str
    begin_token: int | None  # to put before each document
    chat: ChatOptions

    @functools.cached_property
    def key(self) -> str:
        inputs = [(file.digest, file.format) for file in self.inputs]
        fields = self.options.fields
        rules: object = fields, self.options.version, self.begin_token
        if rules == (Fields(*fields[:3]), 1, None):  # as older runs have it cached
            rules = fields[:3]
        if self.options.skips_bad_records:
            rules = rules, "skip"
        chat = self.chat.cache_key(self.tokenizer)
        return digest([FORMAT_VERSION, inputs, rules, self.tokenizer.digest, *chat])

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.chat)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.inputs)

    def is_made(self, prefix: Path) -> bool:
        try:
            meta = IndexedDataset(prefix).meta
        except InputError:
            return False
        return meta is not None and meta.recipe == self.key


class Batch(NamedTuple):
    chunks: list[TextChunk]
    place: InputPosition  # after its last chunk
    bytes_read: int


def tokenize(recipe: Recipe, prefix: Path, workers: int | None, advance: Advance) -> None:
    """Write `prefix`, unless it is up to date. Bad input leaves nothing; a kill leaves a draft."""
    tokenizer = recipe.tokenizer
    meta = Meta(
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
            with contextlib.closing(
                IndexedWriter(folder, meta, token_type(tokenizer.vocab_size))
            ) as writer:
                _fill(writer, recipe, workers or _cores(), advance)
                writer.publish(prefix)
        except InputError:
            writer.discard()
            raise
        except OSError as error:
            raise RunError(
                f"writing tokens to {prefix.parent} failed ({error.strerror}). "
                "Once that is fixed, the same command resumes where this one stopped"
            ) from error


def _fill(writer: IndexedWriter, recipe: Recipe, workers: int, advance: Advance) -> None:
    if writer.tokens:
        log.info("resuming after the %s tokens that an earlier run wrote", f"{writer.tokens:,}")
    saved, done = time.monotonic(), 0
    batches = _batches(recipe, writer.place)
    for batch, encoded in _in_parallel(recipe, batches, workers):
        writer.append(encoded, batch.place)
        advance(batch.bytes_read - done)
        done = batch.bytes_read
        if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            writer.save()
            saved = time.monotonic()
    for file in recipe.inputs:
        if stamp(file.path) != file.stamp:
            raise InputError(f"{file.path} changed while it was read; try again once it is whole")


def _batches(recipe: Recipe, start: InputPosition) -> Iterator[Batch]:
    chunks, size = [], 0
    before = sum(file.size for file in recipe.inputs[: start.file])
    has_template = bool(recipe.tokenizer.settings.get("chat_template"))
    for number, source in enumerate(recipe.inputs[start.file :], start.file):
        with opened(source.path) as file:
            found = read_chunks(file, source.path, source.format, recipe.options, has_template)
            skipped = start.chunks if number == start.file else 0
            for count, chunk in itertools.islice(enumerate(found, 1), skipped, None):
                chunks.append(chunk)
                size += len(chunk.text) + 64  # a short chunk costs more than its text
                if size >= BATCH:
                    read = source.size if file.closed else file.tell()
                    yield Batch(chunks, InputPosition(number, count), before + read)
                    chunks, size = [], 0
        before += source.size
    yield Batch(chunks, InputPosition(len(recipe.inputs)), before)


def _in_parallel(
    recipe: Recipe, batches: Iterator[Batch], workers: int
) -> Iterator[tuple[Batch, Encoded]]:
    """Encode `batches` in order, reading only a little ahead. The tokenizer releases the GIL."""
    pending: deque[tuple[Batch, Future[Encoded]]] = deque()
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


def _encode(recipe: Recipe, chunks: list[TextChunk]) -> Encoded:
    tokenizer, begin = recipe.tokenizer, recipe.begin_token
    end = np.array([tokenizer.eod], np.int32)
    parts: list[Ids] = [end[:0]]
    ends, edges, count = list[int](), list[int](), 0
    skipped, template, extra_records = list[str](), "", 0
    texts = [c.context + c.text for c in chunks if not c.conversation_at and not c.fault]
    encodings = iter(tokenizer.encode_batch(texts))
    for chunk in chunks:
        if chunk.fault:
            skipped.append(chunk.fault)
            continue
        if chunk.conversation_at:  # its template decides on the begin and end tokens
            template = template or template_digest(tokenizer)
            records = list(_encode_conversation(recipe, chunk, skipped))
            extra_records += len(records[1:])
            for ids, unlearned in records:
                parts.append(ids)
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
            if is_prompt or ids[-1:].tolist() != [tokenizer.eod] or recipe.options.version == 1:
                parts.append(end)
                count += 1
            ends.append(count)
    return Encoded(
        np.concatenate(parts),
        np.array(ends, np.int64),
        np.array(edges, np.int64),
        template,
        skipped=skipped,
        extra_records=extra_records,
    )


def _encode_conversation(
    recipe: Recipe, chunk: TextChunk, skipped: list[str]
) -> Iterator[tuple[Ids, NDArray[np.int64]]]:
    """Each record's ids, and the start and stop of each run of them that isn't learned.

    A conversation that may be skipped has no records, and its fault is added to `skipped`.
    """
    try:
        records = recipe.chat_encoder.encode(Conversation(*json.loads(chunk.text)))
    except TemplateError as error:
        raise InputError(f"{chunk.conversation_at}: {error}") from error
    except InputError as error:
        skipped.append(bad_record(f"{chunk.conversation_at}: {error}", recipe.options).fault)
        return
    for ids, learned in records:
        yield ids, np.flatnonzero(np.diff(np.concatenate([[True], learned, [True]])))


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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
