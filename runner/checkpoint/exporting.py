"""Writing whole tensors to safetensors files, with at most one file's tensors in memory."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runner.config.model import ModelConfig
from runner.data.tokenizers.repository import WEIGHTS, WEIGHTS_INDEX
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import links_of

FILE_BYTES = 5 * 10**9

Named = Iterable[tuple[str, Tensor]]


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


def write_file(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, {"format": "pt"})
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
