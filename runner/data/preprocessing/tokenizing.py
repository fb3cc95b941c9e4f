"""From documents to an indexed data set: streaming, in parallel, and the same bytes every time."""

import contextlib
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from runner.data.indexed import FORMAT_VERSION, IndexedDataset, Meta, token_type
from runner.data.preprocessing.cache import digest, stamp
from runner.data.preprocessing.documents import Fields, TextChunk, format_of, opened, read_chunks
from runner.data.preprocessing.indexed_writer import (
    Encoded,
    IndexedWriter,
    InputPosition,
    lock_for_writing,
)
from runner.data.tokenizers.tokenizer import Ids, Tokenizer
from runner.errors import InputError, RunError
from runner.progress import Advance

log = logging.getLogger(__name__)

BATCH = 1 << 18  # characters that a worker takes at a time
SECONDS_BETWEEN_SAVES = 5


class Input(NamedTuple):
    path: Path
    digest: str  # of its content
    stamp: list[int]  # when that was taken


@dataclass(frozen=True)
class Recipe:
    """All that decides the bytes of a prepared data set."""

    inputs: Sequence[Input]
    fields: Fields
    tokenizer: Tokenizer
    tokenizer_name: str

    @property
    def key(self) -> str:
        inputs = [(file.digest, format_of(file.path)) for file in self.inputs]
        return digest([FORMAT_VERSION, inputs, self.fields, self.tokenizer.digest])

    @property
    def size(self) -> int:
        return sum(file.stamp[0] for file in self.inputs)

    def is_made(self, prefix: Path) -> bool:
        try:
            meta = IndexedDataset(prefix).meta
        except InputError:
            return False
        return meta is not None and meta.recipe == self.key


class Batch(NamedTuple):
    chunks: list[TextChunk]
    place: InputPosition  # after its last piece
    bytes_read: int


def tokenize(recipe: Recipe, prefix: Path, workers: int | None, advance: Advance) -> None:
    """Make `prefix`, unless it is made. Bad input leaves nothing; a kill leaves a draft."""
    tokenizer = recipe.tokenizer
    meta = Meta(
        recipe=recipe.key,
        tokenizer=recipe.tokenizer_name,
        fingerprint=tokenizer.fingerprint,
        characters=tokenizer.decode(range(tokenizer.eod)) if tokenizer.kind == "char" else "",
    )
    with lock_for_writing(prefix) as folder:
        if recipe.is_made(prefix):
            return
        try:
            with contextlib.closing(
                IndexedWriter(folder, meta, token_type(tokenizer.vocab_size))
            ) as writer:
                _fill(writer, recipe, workers or _cores(), advance)
                if recipe.is_made(prefix):  # by another writer, where there are no locks
                    writer.discard()
                else:
                    writer.publish(prefix)
        except InputError:
            writer.discard()
            raise
        except OSError as error:
            raise RunError(
                f"writing tokens to {prefix.parent} failed ({error.strerror}). "
                "Once that is mended, the same command goes on from where this one stopped"
            ) from error


def _fill(writer: IndexedWriter, recipe: Recipe, workers: int, advance: Advance) -> None:
    if writer.tokens:
        log.info("going on after the %s tokens that an earlier run wrote", f"{writer.tokens:,}")
    saved, done = time.monotonic(), 0
    batches = _batches(recipe, writer.place)
    for batch, encoded in _in_parallel(recipe.tokenizer, batches, workers):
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
    before = sum(file.stamp[0] for file in recipe.inputs[: start.file])
    for number, source in enumerate(recipe.inputs[start.file :], start.file):
        with opened(source.path) as file:
            counted = enumerate(read_chunks(file, source.path, recipe.fields), 1)
            skipped = start.chunks if number == start.file else 0
            for count, chunk in itertools.islice(counted, skipped, None):
                chunks.append(chunk)
                size += len(chunk.text) + 64  # a short piece costs more than its text
                if size >= BATCH:
                    read = source.stamp[0] if file.closed else file.tell()
                    yield Batch(chunks, InputPosition(number, count), before + read)
                    chunks, size = [], 0
        before += source.stamp[0]
    yield Batch(chunks, InputPosition(len(recipe.inputs)), before)


def _in_parallel(
    tokenizer: Tokenizer, batches: Iterator[Batch], workers: int
) -> Iterator[tuple[Batch, Encoded]]:
    """In order, reading only a little ahead. The tokenizer works outside Python's lock."""
    pending: deque[tuple[Batch, Future[Encoded]]] = deque()
    with (
        mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),  # its own threads ignore ours
        ThreadPoolExecutor(workers) as pool,
    ):
        for batch in batches:
            pending.append((batch, pool.submit(_encode, tokenizer, batch.chunks)))
            if len(pending) > 2 * workers:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)


def _encode(tokenizer: Tokenizer, chunks: list[TextChunk]) -> Encoded:
    end = np.array([tokenizer.eod], np.int32)
    parts: list[Ids] = [end[:0]]
    ends, edges, count = list[int](), list[int](), 0
    encodings = tokenizer.encode_batch([chunk.context + chunk.text for chunk in chunks])
    for chunk, ids in zip(chunks, encodings, strict=True):
        # Many tokenizers treat a text's start specially, so a piece is encoded after its context.
        if chunk.context:
            (context,) = tokenizer.encode_batch([chunk.context])
            joined = not np.array_equal(ids[: len(context)], context)
            ids = tokenizer.encode_batch([chunk.text])[0] if joined else ids[len(context) :]
        if chunk.is_prompt:
            edges += [count, count + len(ids)]
        parts.append(ids)
        count += len(ids)
        if chunk.is_last:
            parts.append(end)
            ends.append(count := count + 1)
    return Encoded(np.concatenate(parts), np.array(ends, np.int64), np.array(edges, np.int64))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
