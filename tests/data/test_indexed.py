import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.__main__ import main
from runner.data import indexed
from runner.data.indexed import IndexedDataset
from runner.data.token_files import summarize
from runner.errors import InputError
from runner.tokenizers.tokenizer import char_tokenizer
from tests.support import refusal, tiny, tiny_config, train
from tests.support.corpora import TEXTS, byte_ids, datasets_of, json_lines, write, write_indexed

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
DOCUMENTS = st.lists(st.lists(st.lists(st.integers(0, 127), max_size=5), max_size=3), max_size=8)
TYPES = st.sampled_from(["u1", "i1", "<i2", "<u2", "<i4", "<i8"])


@pytest.fixture(scope="module")
def megatron():
    # It warns about GPU libraries that it can do without. It also decorates kernels that no test
    # calls with `torch.jit.script`, which PyTorch 2.16 doesn't have.
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        if not hasattr(torch.jit, "script"):
            patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        from megatron.core.datasets import indexed_dataset
    return indexed_dataset


def prepare(path, prefix, *overrides):
    assert main(["task=prepare", f"data.path={path}", f"prepare.out={prefix}", *overrides]) == 0
    return str(prefix)


def test_megatron_reads_what_we_write_and_would_write_the_same_bytes(megatron, tmp_path):
    ours = prepare(write(tmp_path / "a.jsonl", json_lines(TEXTS)), tmp_path / "ours")
    read = megatron.IndexedDataset(ours)
    assert [read[i].tolist() for i in range(len(read))] == [byte_ids([text]) for text in TEXTS]
    builder = megatron.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", np.uint16)
    for text in TEXTS:
        builder.add_item(torch.tensor(byte_ids([text])))
        builder.end_document()
    builder.finalize(f"{tmp_path}/theirs.idx")
    for suffix in (".bin", ".idx"):
        assert Path(ours + suffix).read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_a_large_vocabulary_does_not_overflow(megatron, tmp_path):
    characters = [chr(0x10000 + i) for i in range(70_000)]
    char_tokenizer(characters).save(tmp_path / "tokenizer")
    path = write(tmp_path / "a.jsonl", json_lines([characters[-1]]))
    prefix = prepare(path, tmp_path / "out", f"data.tokenizer={tmp_path}/tokenizer")
    read = megatron.IndexedDataset(prefix)
    assert read[0].tolist() == [70_000, 70_001]


def test_a_document_too_long_for_one_sequence_gets_several(megatron, tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_SEQUENCE", 4)
    monkeypatch.setattr(indexed, "CHUNK", 2)
    texts = ["abcdefghi", "abc", "abcd"]
    read = megatron.IndexedDataset(
        prepare(write(tmp_path / "a.jsonl", json_lines(texts)), tmp_path / "out")
    )
    assert read.sequence_lengths.tolist() == [4, 4, 2, 4, 4, 1]
    assert read.document_indices.tolist() == [0, 3, 4, 6]
    assert np.concatenate(read[:]).tolist() == byte_ids(texts)


@pytest.mark.fast
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_we_read_what_megatron_writes(megatron, tmp_path, dtype):
    builder = megatron.IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", dtype)
    builder.add_document(np.arange(0, 5), [2, 3])
    builder.add_document(np.arange(5, 17), [12])
    builder.finalize(f"{tmp_path}/theirs.idx")
    keys = "data.split=[0,1,0]", "data.isolate_documents=true"
    sample = datasets_of(tiny_config(f"data.path={tmp_path}/theirs", *keys)).valid[0]
    assert sample["tokens"].tolist() == list(range(16))
    assert sample["labels"].tolist() == list(range(1, 17))
    assert sample["documents"].tolist() == [0] * 5 + [1] * 11


@pytest.mark.fast
@SEEDED
@given(DOCUMENTS, TYPES, st.data())
def test_any_stretch_of_any_index_reads_back(documents, dtype, data):
    texts = [[token for sequence in document for token in sequence] for document in documents]
    tokens = [token for text in texts for token in text]
    begins = [place == 0 for text in texts for place in range(len(text))]
    start = data.draw(st.integers(0, len(tokens)))
    stop = data.draw(st.integers(start, len(tokens)))
    with tempfile.TemporaryDirectory() as folder:
        dataset = IndexedDataset(write_indexed(Path(folder, "a"), documents, dtype))
        dataset.check_index()
        assert dataset.tokens.read(start, stop).tolist() == tokens[start:stop]
        assert dataset.begins_document(start, stop).tolist() == begins[start:stop]


@pytest.mark.fast
@SEEDED
@given(DOCUMENTS, TYPES, st.sampled_from([".bin", ".idx"]), st.data())
def test_any_truncation_is_refused(documents, dtype, suffix, data):
    with tempfile.TemporaryDirectory() as folder:
        prefix = write_indexed(Path(folder, "a"), [*documents, [[1]]], dtype)
        content = (path := prefix.with_suffix(suffix)).read_bytes()
        write(path, content[: data.draw(st.integers(0, len(content) - 1))])
        with pytest.raises(InputError, match=rf"a\{suffix} is cut short"):
            IndexedDataset(prefix)


@pytest.mark.fast
def test_damage_to_any_byte_of_the_header_lengths_or_offsets_is_refused(tmp_path):
    prefix = write_indexed(tmp_path / "a", [[[1, 2], [3]], [[4, 5, 6]]])
    content = prefix.with_suffix(".idx").read_bytes()
    for place in range(34 + 3 * 12):
        damaged = bytearray(content)
        damaged[place] ^= 0x81
        write(prefix.with_suffix(".idx"), damaged)
        with pytest.raises(InputError):
            summarize(prefix, lambda size: None)


def test_ids_beyond_the_vocabulary_are_refused_by_name(tmp_path, capfd):
    prefix = write_indexed(tmp_path / "wide", [[[1] * 500, [300]]])
    message = refusal(capfd, *tiny(f"run_dir={tmp_path}/run", f"data.path={prefix}.bin"))
    assert "wide.bin) holds the token id 300, beyond model.vocab_size=257" in message
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", f"data.path={prefix}", "model.vocab_size=301", "train.steps=1")
    write_indexed(prefix, [[[1] * 500, [-1]]], "<i2")
    with pytest.raises(InputError, match="token id -1"):
        datasets_of(tiny_config(f"data.path={prefix}"))


def test_half_a_pair_is_refused(tmp_path, capfd):
    write(tmp_path / "train.bin", bytes(100))
    assert "train.idx can't be read" in refusal(
        capfd, "task=prepare", f"data.path={tmp_path}/train"
    )
