"""The state of users' callbacks, to and from checkpoints.

A state is one `torch.save` record, which the checkpoint holds as a tensor of bytes. It is only
ever read with `weights_only`, so a checkpoint can't run code.
"""

import io
import logging
import re
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import read
from runner.checkpoint.tensors import Part
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.errors import InputError

log = logging.getLogger(__name__)

# What unpickles NumPy's numbers and arrays of numbers. Arrays of objects stay forbidden.
NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    *(example.__reduce__()[0] for example in (np.float64(), np.zeros(0))),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


def serialized(name: str, state: object) -> bytes:
    """The record of `state`, which is checked by loading it."""
    try:
        _load(record := _dump(state), torch.device("cpu"))
    except Exception as error:  # pickling runs the user's own code
        forbidden = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = f"it holds a {forbidden[1]}" if forbidden else str(error).partition("\n")[0]
        raise InputError(
            f"callbacks: the state_dict of {name} can't be saved ({cause}). It may hold tensors, "
            "NumPy arrays, numbers, strings and None, in dicts, lists, tuples and sets"
        ) from error
    return record


def state_part(name: str, record: bytes, rank: int) -> dict[str, Part]:
    values = torch.frombuffer(bytearray(record), dtype=torch.uint8)
    return {_key(name, rank): Part(values, (range(len(record)),), (len(record),))}


def read_record(checkpoint: Checkpoint, name: str, config: Config, rank: int) -> bytes | None:
    """This rank's saved record. Only a rank whose state differed from rank 0's has its own."""
    stored, key = checkpoint.manifest.tensors, _key(name, 0)
    if key not in stored:
        log.info("%s has no state for the callback %s, which starts anew", checkpoint.folder, name)
        return None
    if _has_same_layout(checkpoint, config):
        key = _key(name, rank) if _key(name, rank) in stored else key
    elif any(other.startswith(f"{key}/") for other in stored):
        log.warning(
            "the callback %s had different states on the ranks of another layout; "
            "every rank resumes with rank 0's",
            name,
        )
    (length,) = stored[key].shape
    values = torch.empty(length, dtype=torch.uint8)
    read(checkpoint, key, Part(values, (range(length),), (length,)))
    return values.numpy().tobytes()


def deserialized(name: str, record: bytes, mesh: Mesh) -> Any:
    try:
        return _load(record, mesh.device)
    except Exception as error:
        raise InputError(
            f"the saved state of the callback {name} holds more than tensors and plain values"
        ) from error


def _key(name: str, rank: int) -> str:
    return f"callbacks/{name}/rank_{rank}" if rank else f"callbacks/{name}"


def _has_same_layout(checkpoint: Checkpoint, config: Config) -> bool:
    saved, now = checkpoint.manifest.config, keys.values(config)
    axes = ("tp", "cp", "pp", "dp", "ep", "virtual_stages")
    return all(saved.get(f"parallel.{axis}", 1) == now.get(f"parallel.{axis}", 1) for axis in axes)


def _dump(state: object) -> bytes:
    """It says which tensors were on a GPU but not on which, so equal states give equal bytes."""
    leaves, structure = tree_flatten(state)
    on_gpu = [isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves]
    leaves = [leaf.cpu() if moves else leaf for leaf, moves in zip(leaves, on_gpu, strict=True)]
    torch.save({"state": tree_unflatten(leaves, structure), "on_gpu": on_gpu}, file := io.BytesIO())
    return file.getvalue()


def _load(record: bytes, device: torch.device) -> Any:
    """Tensors that were on a GPU go to `device`."""
    with torch.serialization.safe_globals(NUMPY):
        saved = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
    leaves, structure = tree_flatten(saved["state"])
    pairs = zip(leaves, saved["on_gpu"], strict=True)
    return tree_unflatten([leaf.to(device) if moves else leaf for leaf, moves in pairs], structure)
