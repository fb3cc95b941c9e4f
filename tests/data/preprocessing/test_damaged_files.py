"""Damage that the standard library's readers pass over in silence."""

import bz2
import lzma

import pytest

from runner.errors import InputError
from tests.support.corpora import byte_ids, json_lines, tokens_of, write

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("module", [lzma, bz2])
def test_every_stream_of_a_compressed_file_is_read_or_the_file_is_refused(module, tmp_path):
    texts = ["first " * 9000, "second"]
    first, second = (module.compress(json_lines([text]).encode()) for text in texts)
    for whole in (first + second, first + bytes(20_000) + second + bytes(4)):
        assert tokens_of(write(tmp_path / "whole.jsonl", whole)) == byte_ids(texts)
    for damaged in (b"?" + second[1:], second[:30] + bytes(8) + second[38:], second[:-5]):
        with pytest.raises(InputError, match="cut short or damaged"):
            tokens_of(write(tmp_path / "damaged.jsonl", first + damaged))


def test_a_stray_quote_that_would_merge_the_rows_of_a_tsv_file_is_refused(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n0\tfine\n1\t"Hello\n2\tworld\n\n3\tsix foot 2"\n')
    with pytest.raises(InputError, match="line 3: a quote joins 4 lines"):
        tokens_of(path)
    path = write(tmp_path / "b.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"def f():\n\treturn"\n')
    assert tokens_of(path) == byte_ids(["two\nlines", "def f():\n\treturn"])
