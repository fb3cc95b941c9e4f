"""Writing whole tensors to safetensors files, with at most one file's tensors in memory."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runner.checkpoint.tensors import has_overflowed, overflow_message
from runner.config.model import ModelConfig
from runner.errors import DivergedError, InputError
from runner.kernels.matmul import DTYPES
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import links_of
from runner.tokenizers.repository import WEIGHTS, WEIGHTS_INDEX
from runner.weights.readers import read_whole
from runner.weights.source import Weights

FILE_BYTES = 5 * 10**9

Named = Iterable[tuple[str, Tensor]]


def exported_tensors(
    weights: Weights, declared: Mapping[str, Tensor], dtype: str, in_fp32: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """Each of the `declared` tensors, unsharded and in `export.dtype`, read one at a time."""
    for name, tensor in declared.items():
        values = read_whole(weights, name, tensor.shape, tensor.dtype)
        yield name, rounded(name, values, dtype, in_fp32)


def rounded(name: str, tensor: Tensor, dtype: str, in_fp32: Sequence[str] = ()) -> Tensor:
    """`tensor` in `export.dtype`. Values that have diverged, or that don't fit, are refused.

    One that matches a glob of `in_fp32` is converted only if that changes none of its values.
    """
    if has_overflowed(tensor):
        raise DivergedError(
            f"these weights have diverged: {overflow_message(name)}; use an earlier checkpoint"
        )
    result = tensor.to(DTYPES[dtype]) if tensor.is_floating_point() else tensor
    if any(fnmatchcase(name, glob) for glob in in_fp32) and (result != tensor).any():
        return tensor
    if dtype == "fp16" and (result.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has values too large for export.dtype=fp16; use bf16 or fp32")
    return result


def as_transformers_has_them(model: ModelConfig, tensors: Named) -> Iterator[tuple[str, Tensor]]:
    """Convert our tensors to `transformers`' format: renamed, fused, split and transposed."""
    fused: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        for link in links_of(model, name):
            parts = fused[link.name]
            parts[link.part] = tensor if link.expert is None else tensor[link.expert]
            if len(parts) == link.parts:
                whole = fuse([parts.pop(index) for index in range(link.parts)], link)
                yield link.name, whole.T.contiguous() if link.transposed else whole


def fuse(parts: Sequence[Tensor], link: Link) -> Tensor:
    """Join our tensors that `transformers` holds as one, such as Q, K and V, by their rows."""
    return torch.cat([part.unflatten(0, (link.groups, -1)) for part in parts], 1).flatten(0, 1)


def write_safetensors(tensors: Named, folder: Path, file_bytes: int = FILE_BYTES) -> None:
    """One file or, for a large model, several with an index."""
    contents, total = [], 0
    for number, group in enumerate(_in_groups(tensors, file_bytes)):
        write_file(group, folder / f"{number}.part")
        contents.append(list(group))
        total += sum(tensor.nbytes for tensor in group.values())
        group.clear()
    count = len(contents)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = WEIGHTS if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if count > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def write_file(
    tensors: dict[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    try:
        save_file(tensors, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:  # how the library reports a full disk
        raise OSError(error) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private


def _in_groups(tensors: Named, max_bytes: int) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > max_bytes:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += tensor.nbytes
    yield group
