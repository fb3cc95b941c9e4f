"""Small corpora on disk, and ways to read them back."""

import json
import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from runner.config.data import DataConfig
from runner.config.timeline import Progress
from runner.data.datasets import build_datasets
from runner.data.iterators import sample_counts
from runner.data.preprocessing.corpus import prepare_corpus
from runner.errors import InputError
from runner.tokenizers.tokenizer import load_tokenizer

EOD = 256
TEXTS = ["Première ligne\nsecond line", 'a "quoted" \\ word', "世界 🙂", "last"]


def json_lines(records):
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def byte_ids(texts):
    return [token for text in texts for token in (*text.encode(), EOD)]


def tokens_of(path, tokenizer=None, **keys):
    """The ids that `path` is tokenized to."""
    (source,) = prepare_corpus(DataConfig(path=str(path), **keys), tokenizer).sources
    return [int(i) for prefix, _ in source.parts for i in np.fromfile(f"{prefix}.bin", "<u2")]


def datasets_of(config):
    return build_datasets(config, prepare_corpus(config.data), sample_counts(config, Progress()))


def write_indexed(prefix, documents, dtype="<u2"):
    """Megatron's format, by its description. A document is a list of sequences of ids."""
    sequences = [sequence for document in documents for sequence in document]
    lengths, dtype = [len(sequence) for sequence in sequences], np.dtype(dtype)
    code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}[dtype.name]
    offsets = np.cumsum([0, *lengths])[:-1] * dtype.itemsize
    starts = np.cumsum([0, *map(len, documents)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(starts))
    arrays = np.array(lengths, "<i4"), offsets.astype("<i8"), starts.astype("<i8")
    write(Path(f"{prefix}.idx"), header + b"".join(array.tobytes() for array in arrays))
    write(Path(f"{prefix}.bin"), np.array([i for s in sequences for i in s], dtype).tobytes())
    return prefix


def hub_tokenizer(name):
    try:
        return load_tokenizer(name)
    except InputError as error:
        if os.environ.get("LOCKSTEP_REQUIRE_ALL") == "1":
            raise
        pytest.skip(f"can't download {name}: {error}")


def questions(count=23):
    """Some contexts are empty, too long, or end in spaces. Characters aren't bytes."""
    draw = random.Random(0)

    def text(lengths):
        return "".join(draw.choices("abcdé  ", k=draw.choice(lengths)))

    return [
        {"context": text([0, 3, 9, 70]), "choices": choices, "answer": draw.randrange(len(choices))}
        for choices in ([text([1, 2, 4]) for _ in range(draw.randint(2, 4))] for _ in range(count))
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
