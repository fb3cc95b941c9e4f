import errno
import fcntl
import functools
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runner.config.data import DataConfig
from runner.data.preprocessing import corpus, corpus_files, decoding, tokenizing
from runner.data.preprocessing.builtin import builtin_documents
from runner.data.preprocessing.corpus import is_prepared, prepare_corpus, prepare_prefix
from runner.data.preprocessing.tokenizing import IndexedWriter
from runner.errors import InputError, RunError
from runner.tokenizers.tokenizer import ByteTokenizer
from tests.support.corpora import TEXTS, byte_ids, json_lines, tokens_of, write, write_indexed


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """A folder that takes many batches, with a text of many chunks and with prompts."""
    texts = builtin_documents()[:60]
    write(tmp_path / "in" / "a.jsonl", json_lines(texts[:10]))
    write(tmp_path / "in" / "b.txt", "".join(texts[10:]))
    write(tmp_path / "in" / "c.jsonl", json_lines({"prompt": t, "completion": "ok"} for t in texts))
    monkeypatch.setattr(tokenizing, "BATCH", 10_000)
    return DataConfig(path=str(tmp_path / "in"))


@pytest.fixture
def reads(monkeypatch):
    """The names of the raw files that are opened, and of the data sets that are scanned."""
    names, summarize = set(), corpus.summarize

    def noting(function, path, *rest):
        names.add(path.name)
        return function(path, *rest)

    for module in (corpus_files, tokenizing):
        monkeypatch.setattr(module, "opened", functools.partial(noting, decoding.opened))
    monkeypatch.setattr(corpus, "summarize", functools.partial(noting, summarize))
    return names


@pytest.fixture
def encoded(monkeypatch):
    """The texts that are tokenized."""
    texts, encode = [], ByteTokenizer.encode_batch
    monkeypatch.setattr(
        ByteTokenizer,
        "encode_batch",
        lambda self, batch: texts.extend(batch) or encode(self, batch),
    )
    return texts


def prepared(data, folder, workers=2):
    prepare_prefix(data, folder / "corpus", workers=workers)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.fast
def test_the_bytes_depend_neither_on_workers_nor_on_batches(mixed, tmp_path, monkeypatch):
    expected = prepared(mixed, tmp_path / "one", workers=1)
    assert sorted(expected) == ["corpus.bin", "corpus.idx", "corpus.meta", "corpus.prompts"]
    assert prepared(mixed, tmp_path / "five", workers=5) == expected
    monkeypatch.setattr(tokenizing, "BATCH", 1 << 20)
    assert prepared(mixed, tmp_path / "whole") == expected


def prepare_until_killed(data, prefix, appends):
    tokenizing.BATCH, tokenizing.SECONDS_BETWEEN_SAVES = 10_000, 0
    append, counter = IndexedWriter.append, iter(range(appends, -1, -1))

    def append_and_maybe_die(draft, *arguments):
        append(draft, *arguments)
        if not next(counter):
            draft.close()  # leaves bytes on the disk that the saved state doesn't know of
            os.kill(os.getpid(), signal.SIGKILL)

    IndexedWriter.append = append_and_maybe_die
    prepare_prefix(data, prefix)


def test_killed_work_resumes_to_the_same_bytes(mixed, tmp_path, encoded):
    expected, all_texts = prepared(mixed, tmp_path / "unbroken"), len(encoded)
    for appends in (2, 5):
        arguments = mixed, tmp_path / "out" / "corpus", appends
        context = multiprocessing.get_context("forkserver")
        (process := context.Process(target=prepare_until_killed, args=arguments)).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert not list((tmp_path / "out").glob("corpus*"))
    encoded.clear()
    assert prepared(mixed, tmp_path / "out") == expected
    assert 0 < len(encoded) < all_texts - 10


@pytest.mark.fast
def test_a_full_disk_keeps_the_old_output_and_the_work_done(mixed, tmp_path, monkeypatch):
    old = prepared(DataConfig(path=f"{mixed.path}/a.jsonl"), tmp_path / "out")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr("runner.data.preprocessing.tokenizing.write_index", full)
        prepared(mixed, tmp_path / "out")
    assert {p.name: p.read_bytes() for p in (tmp_path / "out").glob("corpus*")} == old
    assert prepared(mixed, tmp_path / "out") == prepared(mixed, tmp_path / "unbroken")


@pytest.mark.fast
def test_many_at_once_tokenize_once(tmp_path, encoded):
    texts = builtin_documents()[:40]
    path = write(tmp_path / "a.jsonl", json_lines(texts))
    with ThreadPoolExecutor(6) as pool:  # each opens the lock's file anew, as a process would
        assert list(pool.map(tokens_of, [path] * 6)) == [byte_ids(texts)] * 6
    assert encoded == texts


@pytest.mark.fast
def test_a_file_system_without_locks_still_works(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert tokens_of(write(tmp_path / "a.jsonl", json_lines(TEXTS))) == byte_ids(TEXTS)


@pytest.mark.fast
@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_unchanged_files_are_not_read_again(mixed, reads, tokenizer):
    data = mixed.model_copy(update={"tokenizer": tokenizer})
    assert not is_prepared(data) and not reads
    first = prepare_corpus(data)
    reads.clear()
    assert is_prepared(data) and prepare_corpus(data).fingerprint == first.fingerprint
    assert not reads


@pytest.mark.fast
def test_a_foreign_prefix_is_scanned_once(tmp_path, reads):
    data = DataConfig(path=str(write_indexed(tmp_path / "a", [[[1, 2, 3]]])))
    first = prepare_corpus(data)
    reads.clear()
    assert prepare_corpus(data).sources == first.sources and not reads
    write_indexed(tmp_path / "a", [[[1, 3, 2]], []])
    assert prepare_corpus(data).fingerprint != first.fingerprint


@pytest.mark.fast
def test_only_new_content_is_tokenized(tmp_path, encoded):
    for name in "ab":
        write(tmp_path / f"{name}.txt", f"{name}\n")
    tokens_of(tmp_path)
    encoded.clear()
    (tmp_path / "a.txt").rename(tmp_path / "c.txt")
    before = (tmp_path / "b.txt").stat()
    os.utime(write(tmp_path / "b.txt", "B\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(tmp_path) == byte_ids(["B\n", "a\n"])
    assert encoded == ["B\n"]


@pytest.mark.fast
def test_many_small_files_share_few_entries(tmp_path, cache, monkeypatch, encoded):
    monkeypatch.setattr(corpus, "GROUP_BYTES", 200)
    texts = [f"file {i:03}\n" for i in range(150)]
    for text in texts:
        write(tmp_path / f"{text.strip()}.txt", text)
    assert tokens_of(tmp_path) == byte_ids(texts)
    assert 1 < len(list(cache.glob("tokens/*.bin"))) < 20
    encoded.clear()
    write(tmp_path / "file 000 and a half.txt", "new\n")
    assert tokens_of(tmp_path) == byte_ids(["new\n", *texts])
    assert len(encoded) < 75


@pytest.mark.fast
def test_a_damaged_entry_is_made_again(tmp_path, cache):
    tokens_of(path := write(tmp_path / "a.jsonl", json_lines(TEXTS)))
    for file in (*cache.glob("tokens/*.bin"), *cache.glob("notes/*")):
        os.truncate(file, 4)
    assert tokens_of(path) == byte_ids(TEXTS)


@pytest.mark.fast
def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, cache, monkeypatch):
    path, append = write(tmp_path / "a.txt", "old\n"), IndexedWriter.append
    monkeypatch.setattr(
        IndexedWriter, "append", lambda *args: (append(*args), write(path, "longer\n"))
    )
    with pytest.raises(InputError, match="changed while it was read"):
        tokens_of(path)
    assert not list(cache.glob("tokens/*"))


@pytest.mark.fast
@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_the_fingerprint_is_of_the_tokens_wherever_they_are(mixed, tmp_path, tokenizer):
    def fingerprint(path):
        return prepare_corpus(DataConfig(path=str(path), tokenizer=tokenizer)).fingerprint

    prepared(mixed.model_copy(update={"tokenizer": tokenizer}), tmp_path / "out")
    assert fingerprint(tmp_path / "out" / "corpus") == (raw := fingerprint(mixed.path))
    Path(mixed.path, "a.jsonl").rename(Path(mixed.path, "z.jsonl"))
    assert fingerprint(mixed.path) != raw


@pytest.mark.fast
def test_tokens_are_cached_where_release_919c1f3_cached_them(tmp_path, cache):
    tokens_of(write(tmp_path / "a.txt", "hello\n"))
    assert (cache / "tokens" / "586759a79112328b211f2039a08a9f85.bin").exists()
