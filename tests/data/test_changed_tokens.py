"""Tokens that have changed on disk are never trained on."""

import os
from pathlib import Path

import numpy as np
import pytest

from runner.config.data import DataConfig
from runner.data import indexed, token_files
from runner.data.preprocessing.corpus import prepare_corpus, prepare_prefix
from runner.errors import InputError, RunError
from tests.support import tiny_config
from tests.support.corpora import datasets_of, json_lines, write, write_indexed

pytestmark = pytest.mark.fast

PAIRS = json_lines({"prompt": f"{n}+1=", "completion": f"{n + 1}"} for n in range(40))


def zero(path, start=0, stop=None):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes((stop or path.stat().st_size) - start))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("limit", [1 << 20, 0], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["bare", "stream", "records"])
def test_a_file_that_is_overwritten_in_a_run_is_an_error(tmp_path, monkeypatch, kind, limit):
    monkeypatch.setattr(token_files, "MAX_REREAD", limit)
    file = tmp_path / "train.bin"
    if kind == "bare":
        write(file, np.arange(5, 205, dtype="<u2").tobytes())
    else:
        write_indexed(tmp_path / "train", [[[7] * 10]] * 20)
    os.utime(file, (1, 1))
    keys = f"data.path={file}", f"data.packing={kind.replace('bare', 'stream')}"
    samples = datasets_of(tiny_config(*keys)).train
    before = samples[0]["tokens"]
    os.link(file, tmp_path / "backup")
    file.chmod(0o600)
    assert (samples[0]["tokens"] == before).all()
    zero(file)
    with pytest.raises(RunError, match=r"train\.bin was changed while the run was reading it"):
        samples[0]


@pytest.mark.parametrize(
    ("suffix", "start", "stop"),
    [(".bin", 0, None), (".bin", 100, 102), (".prompts", 16, 32), (".idx", 0, None)],
)
def test_a_damaged_cache_entry_is_tokenized_again(tmp_path, cache, suffix, start, stop):
    data = DataConfig(path=str(write(tmp_path / "a.jsonl", PAIRS)))
    fingerprint, whole = prepare_corpus(data).fingerprint, contents(cache / "tokens")
    zero(*(cache / "tokens").glob(f"*{suffix}"), start, stop)
    assert prepare_corpus(data).fingerprint == fingerprint
    assert contents(cache / "tokens") == whole


def test_a_warm_start_reads_no_tokens(tmp_path, monkeypatch):
    data = DataConfig(path=str(write(tmp_path / "a.jsonl", PAIRS)))
    prepare_corpus(data)
    files, read = set(), indexed.OpenFile.read
    monkeypatch.setattr(
        indexed.OpenFile, "read", lambda self, *at: files.add(self.path.suffix) or read(self, *at)
    )
    prepare_corpus(data)
    assert files == {".idx"}


def test_a_damaged_prefix_is_refused_until_it_is_prepared_again(tmp_path):
    data, prefix = DataConfig(path=str(write(tmp_path / "a.jsonl", PAIRS))), tmp_path / "out" / "x"
    prepare_prefix(data, prefix)
    whole = contents(prefix.parent)
    zero(Path(f"{prefix}.bin"))
    with pytest.raises(InputError, match=r"x\.bin is damaged"):
        prepare_corpus(DataConfig(path=str(prefix)))
    prepare_prefix(data, prefix)
    assert contents(prefix.parent) == whole
