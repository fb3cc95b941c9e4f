"""Megatron-LM's two formats, as the same thing: the training run's `args`, and sharded tensors."""

import functools
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from runner.checkpoint import finding
from runner.checkpoint.finding import candidates, is_megatrons
from runner.errors import InputError
from runner.weights.megatron.pickles import (
    Placeholder,
    TensorOnDisk,
    dict_in,
    read_pickle,
    read_torch_save,
    reading,
    tensor_in,
)

RANK_FILE = "model_optim_rng.pt"
# What versions differ in before a tensor's name, which is dropped.
PREFIX = re.compile(r"(language_model\.)?((decoder|encoder|transformer)\.)?")
LAYER = re.compile(r"layers\.(\d+)\.(.+)")
NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\..*|.*(_extra_state|inv_freq)")
COLUMN_PARALLEL = re.compile(
    r"(.*\.)?(word_embeddings(_for_head)?|output_layer|linear_qkv|query_key_value|linear_fc1"
    r"|dense_h_to_4h)\.(weight|bias)"
)
ROW_PARALLEL = re.compile(r".*\.(linear_proj|dense|linear_fc2|dense_4h_to_h)\.weight")


class SavedBytes(NamedTuple):
    """The bytes of one `torch.save` in a file of `torch_dist`."""

    file: Path
    start: int
    length: int


class Piece(NamedTuple):
    """A box of a tensor. In a stack of layers, `values` may hold `layers`, of which it is one."""

    box: tuple[range, ...]
    values: TensorOnDisk | SavedBytes
    layers: int = 1
    layer: int = 0


@dataclass(frozen=True)
class ShardedTensor:
    shape: tuple[int, ...]
    pieces: list[Piece] = field(default_factory=list)
    # A fused tensor's rows are in this many blocks, each of which has rows of every part.
    blocks: int = 1


@dataclass(frozen=True)
class MegatronCheckpoint(ABC):
    folder: Path

    @property
    @abstractmethod
    def common(self) -> dict[str, Any]:
        """What all ranks saved alike, such as `args` and `checkpoint_version`."""

    @property
    @abstractmethod
    def tensors(self) -> dict[str, ShardedTensor]:
        """The model's tensors, with layers numbered through all pipeline stages."""

    @property
    def args(self) -> dict[str, Any]:
        args = self.common.get("args")
        args = args.state if isinstance(args, Placeholder) else args
        if not isinstance(args, dict):
            raise InputError("it has no `args`, which Megatron-LM saves to describe the model")
        return args


def find_megatron_checkpoint(path: str) -> Path | None:
    """`path`, or the checkpoint in it that its tracker file names, if Megatron-LM wrote that."""
    folder = Path(path).expanduser()
    if is_megatrons(folder):
        return folder
    found = [checkpoint for checkpoint in candidates(folder) if is_megatrons(checkpoint)]
    if not found or not (tracker := found[0].parent / finding.TRACKER).exists():
        return next(iter(found), None)
    with reading(tracker):
        named = tracker.read_text().strip()
        step = None if named == finding.RELEASE else int(named)
    if (folder := finding.get_checkpoint_name(tracker.parent, step)) not in found:
        raise InputError(f"{tracker} names {folder.name}, which isn't there; try {found[0]}")
    return folder


def open_megatron_checkpoint(folder: Path) -> MegatronCheckpoint:
    if any(folder.glob(f"mp_rank_*/{RANK_FILE}")):
        return PerRankFiles(folder)
    if not (folder / ".metadata").exists():
        raise InputError(
            "it has no .metadata, so its save didn't finish, or its format is neither torch nor "
            "torch_dist"
        )
    return TorchDist(folder)


class PerRankFiles(MegatronCheckpoint):
    """`--ckpt-format torch`: one pickle for each tensor-parallel rank of each pipeline stage."""

    @functools.cached_property
    def common(self) -> dict[str, Any]:
        return _state_in(min(self.folder.glob(f"mp_rank_*/{RANK_FILE}")))

    @functools.cached_property
    def tensors(self) -> dict[str, ShardedTensor]:
        # For each pipeline rank, each virtual stage's list of the tp ranks' tensors.
        ranks = [list(zip(*map(_virtual_stages, files), strict=True)) for files in self._files()]
        tensors, first_layer = {}, 0
        for shards in (stage for stages in zip(*ranks, strict=True) for stage in stages):
            layers = 0
            for name in shards[0]:
                joined = _joined(name, [shard[name] for shard in shards])
                if match := LAYER.fullmatch(name):
                    layers = max(layers, int(match[1]) + 1)
                    name = f"layers.{first_layer + int(match[1])}.{match[2]}"
                tensors[name] = joined
            first_layer += layers
        return tensors

    def _files(self) -> list[list[Path]]:
        """For each pipeline rank, the files of its tensor-parallel ranks."""
        matches = (re.fullmatch(r"mp_rank_(\d+)(_\d+)?", p.name) for p in self.folder.iterdir())
        found = [(int(m[1]) + 1, int((m[2] or "_0")[1:]) + 1) for m in matches if m]
        sizes = (
            self.args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline")
        )
        tp, pp = map(max, zip(sizes, *found, strict=True))
        stages = [f"_{rank:03d}" for rank in range(pp)] if pp > 1 else [""]
        return [
            [self.folder / f"mp_rank_{rank:02d}{stage}" / RANK_FILE for rank in range(tp)]
            for stage in stages
        ]


def _state_in(file: Path) -> dict[str, Any]:
    if (state := dict_in(read_torch_save(file))) is None:
        raise InputError(f"{file} doesn't hold a dict, so Megatron-LM didn't write it")
    return state


def _virtual_stages(file: Path) -> list[dict[str, TensorOnDisk]]:
    state = _state_in(file)
    with reading(file):
        count = sum(re.fullmatch(r"model\d+", key) is not None for key in state)
        models = [state[f"model{index}"] for index in range(count)] or [state["model"]]
        return [dict(_leaves(model, "")) for model in models]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, TensorOnDisk]]:
    if (items := dict_in(value)) is not None:
        for key, inner in items.items():
            if not NOT_WEIGHTS.fullmatch(key):
                yield from _leaves(inner, f"{path}.{key}" if path else key)
    elif (tensor := tensor_in(value)) is not None:
        yield PREFIX.sub("", path, count=1), tensor
    elif value is not None:
        raise InputError(f"its {path} is not a plain floating-point tensor; is it quantized?")


def _joined(name: str, shards: list[TensorOnDisk]) -> ShardedTensor:
    """The tp ranks' shards, concatenated. Of a tensor that is replicated, the first copy."""
    shape = shards[0].shape
    if not COLUMN_PARALLEL.fullmatch(name) and not ROW_PARALLEL.fullmatch(name):
        return ShardedTensor(shape, [Piece(tuple(map(range, shape)), shards[0])])
    axis, pieces, end = 1 if ROW_PARALLEL.fullmatch(name) else 0, [], 0
    for shard in shards:
        box = list(map(range, shard.shape))
        box[axis] = range(end, end := end + shard.shape[axis])
        pieces.append(Piece(tuple(box), shard))
    return ShardedTensor((*shape[:axis], end, *shape[axis + 1 :]), pieces, blocks=len(shards))


class TorchDist(MegatronCheckpoint):
    """`--ckpt-format torch_dist`: a checkpoint of `torch.distributed.checkpoint`."""

    @functools.cached_property
    def common(self) -> dict[str, Any]:
        if (file := self.folder / "common.pt").exists():
            return _state_in(file)
        record = self._records["common_state/shard_0_1"].get(())  # its place from core 0.19
        return (dict_in(read_torch_save(*record)[0]) or {}) if record else {}

    @functools.cached_property
    def tensors(self) -> dict[str, ShardedTensor]:
        tensors: dict[str, ShardedTensor] = {}
        for key, stored in self._metadata["state_dict_metadata"].items():
            if not stored.name.endswith("TensorStorageMetadata") or NOT_WEIGHTS.fullmatch(key):
                continue
            name, shape = PREFIX.sub("", key, count=1), _size(stored.state["size"])
            pieces = []
            for chunk in stored.state["chunks"]:
                origin, size = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
                box = tuple(range(a, a + n) for a, n in zip(origin, size, strict=True))
                pieces.append(Piece(box, self._records[key][origin]))
            is_stacked = name.startswith("layers.") and not LAYER.fullmatch(name)
            whole = ShardedTensor(shape, pieces)
            tensors |= _unstacked(name, whole) if is_stacked else {name: whole}
        return tensors

    @functools.cached_property
    def _metadata(self) -> dict[str, Any]:
        state: dict[str, Any] = read_pickle(self.folder / ".metadata").state
        return state

    @functools.cached_property
    def _records(self) -> dict[str, dict[tuple[int, ...], SavedBytes]]:
        """For each key, where the chunk with each origin is."""
        records: dict[str, dict[tuple[int, ...], SavedBytes]] = defaultdict(dict)
        for index, place in self._metadata["storage_data"].items():
            if not NOT_WEIGHTS.fullmatch(key := index.state["fqn"]):
                file = self.folder / Path(place.state["relative_path"]).name
                record = SavedBytes(file, place.state["offset"], place.state["length"])
                records[key][_size(index.state.get("offset"))] = record
        return records


def _size(value: Any) -> tuple[int, ...]:
    """Of the placeholder of a `torch.Size`, a sequence or None."""
    return tuple(value.arguments[0] if isinstance(value, Placeholder) else value or ())


def _unstacked(name: str, stack: ShardedTensor) -> dict[str, ShardedTensor]:
    """Layers that are alike are saved as one tensor, whose first axis counts them."""
    layers = [ShardedTensor(stack.shape[1:]) for _ in range(stack.shape[0])]
    for piece in stack.pieces:
        held, *box = piece.box
        for position, layer in enumerate(held):
            layers[layer].pieces.append(Piece(tuple(box), piece.values, len(held), position))
    return {name.replace("layers.", f"layers.{i}.", 1): layer for i, layer in enumerate(layers)}
