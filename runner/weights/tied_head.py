"""Finding a head of its own in a model whose config says that it is tied.

Older versions of `peft` save such models when they merge an adapter, and `transformers` then
doesn't tie them. It is part of the architecture, so this reads the files without torch.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from runner.config.model import ModelConfig
from runner.models.huggingface.conversion import embedding_names, plain_name

CHUNK_BYTES = 1 << 24
LENGTH_BYTES = 8  # a safetensors file is the length of its header, the header, and the data


def stores_both(names: Iterable[str], model: ModelConfig) -> bool:
    """Whether tensors with these `names` include both the embedding and the tied head."""
    return set(map(plain_name, embedding_names(model))) <= set(map(plain_name, names))


def has_own_head(files: Iterable[Path], model: ModelConfig) -> bool:
    """Whether they differ. A damaged file is left for the check of the weights to report."""
    try:
        places = {plain_name(n): (f, entry) for f in files for n, entry in _header(f).items()}
        if not stores_both(places, model):
            return False
        embedding, head = (_chunks(*places[plain_name(name)]) for name in embedding_names(model))
        return any(ours != theirs for ours, theirs in zip_longest(embedding, head))
    except (KeyError, OSError, TypeError, ValueError):
        return False


def _header(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(LENGTH_BYTES), "little")
        return dict(json.loads(opened.read(length))) if length < CHUNK_BYTES else {}


def _chunks(file: Path, entry: dict[str, Any]) -> Iterator[bytes]:
    start, stop = entry["data_offsets"]
    with file.open("rb") as opened:
        opened.seek(LENGTH_BYTES + int.from_bytes(opened.read(LENGTH_BYTES), "little") + start)
        for offset in range(start, stop, CHUNK_BYTES):
            yield opened.read(min(CHUNK_BYTES, stop - offset))
