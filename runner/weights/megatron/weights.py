"""The tensors of a Megatron-LM checkpoint by our names, read box by box from mapped files."""

import logging
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runner.checkpoint.tensors import TensorSlice
from runner.config.model import ModelConfig
from runner.distributed.placement import Box, overlap, within
from runner.errors import InputError
from runner.weights.megatron.arguments import has_linear_biases, has_zero_centered_norms
from runner.weights.megatron.formats import MegatronCheckpoint, Piece, SavedBytes, ShardedTensor
from runner.weights.megatron.pickles import (
    FLOAT_STORAGES,
    mapped,
    read_torch_save,
    reading,
    tensor_in,
)
from runner.weights.source import Weights

log = logging.getLogger(__name__)

Rows = NDArray[np.int64]

QKV = (
    "self_attention.linear_qkv.{}",
    "self_attention.query_key_value.{}",
    "attention.query_key_value.{}",
)
FC1 = ("mlp.linear_fc1.{}", "mlp.dense_h_to_4h.{}")
# For each of our modules, the names that its weight or bias has had in Megatron.
NAMES = {
    "embedding.tokens": ("embedding.word_embeddings.{}",),
    "embedding": ("embedding.position_embeddings.weight",),
    "attention_norm": (
        "input_layernorm.{}",
        "input_norm.{}",
        "self_attention.linear_qkv.layer_norm_{}",
    ),
    "attention.query": QKV,
    "attention.key": QKV,
    "attention.value": QKV,
    "attention.query_norm": ("self_attention.q_layernorm.{}",),
    "attention.key_norm": ("self_attention.k_layernorm.{}",),
    "attention.out": (
        "self_attention.linear_proj.{}",
        "self_attention.dense.{}",
        "attention.dense.{}",
    ),
    "mlp_norm": (
        "pre_mlp_layernorm.{}",
        "post_attention_layernorm.{}",
        "post_attention_norm.{}",
        "mlp.linear_fc1.layer_norm_{}",
    ),
    "mlp.gate": (*FC1, "mlp.linear_fc1.{}_w"),
    "mlp.up": (*FC1, "mlp.linear_fc1.{}_v"),
    "mlp.down": ("mlp.linear_fc2.{}", "mlp.dense_4h_to_h.{}"),
    "head.norm": ("final_layernorm.{}", "final_norm.{}"),
    "head.output": ("output_layer.{}",),
}
OUR_NAME = re.compile(r"(?:blocks\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<leaf>\w+)")
EMBEDDING = "embedding.word_embeddings.weight"
TIED_COPIES = ("output_layer.weight", "word_embeddings_for_head.weight")  # on the last stage
COMPARED_ROWS = 64


class MegatronWeights(Weights):
    def __init__(self, checkpoint: MegatronCheckpoint, model: ModelConfig) -> None:
        self.model, self.tensors, self.args = model, checkpoint.tensors, checkpoint.args
        self.version = checkpoint.common.get("checkpoint_version", 0)
        self.folder = checkpoint.folder

    def read(self, name: str, part: TensorSlice) -> None:
        if (theirs := self._their_name(name)) is None:
            part.values.zero_()
            return
        rows = self._rows(name, theirs, part.shape[0])[part.box[0].start : part.box[0].stop]
        _gather(theirs, self.tensors[theirs], rows, part.box[1:], part.values)
        if name.endswith("norm.weight") and has_zero_centered_norms(self.args):
            part.values.add_(1)

    def holds(self, name: str) -> bool:
        try:
            self._their_name(name)
        except InputError:
            return False
        return True

    def finish(self) -> None:
        log.info("loaded the weights of Megatron-LM's checkpoint %s", self.folder)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse one that holds more or less than the model whose tensors have `shapes`."""
        unused = set(self.tensors)
        for name, (rows, *rest) in shapes.items():
            if (theirs := self._their_name(name)) is None:
                continue
            unused.discard(theirs)
            found, needed = list(self.tensors[theirs].shape), [self._height(theirs, rows), *rest]
            if found != needed:
                raise InputError(f"its {theirs} has shape {found}, but its args make it {needed}")
        if self.model.tied:
            for copy in unused.intersection(TIED_COPIES):
                self._check_tied(copy)
                unused.remove(copy)
        if unused:
            raise InputError(f"the model has no place for its {min(unused)} ({len(unused)} in all)")

    def _their_name(self, name: str) -> str | None:
        """None for a bias that Megatron's model doesn't have."""
        ours = OUR_NAME.fullmatch(name)
        if ours is None or ours["module"] not in NAMES:
            raise InputError(f"it has nothing to fill your model's {name} with")
        layer = "" if ours["layer"] is None else f"layers.{ours['layer']}."
        names = [layer + pattern.format(ours["leaf"]) for pattern in NAMES[ours["module"]]]
        if found := next((theirs for theirs in names if theirs in self.tensors), None):
            return found
        is_linear_bias = ours["leaf"] == "bias" and not ours["module"].endswith("norm")
        is_expected = has_linear_biases(self.args) or (
            _is(QKV, names[0]) and self.args.get("add_qkv_bias")
        )
        if is_linear_bias and not is_expected:
            return None
        raise InputError(f"its weights lack {names[0]}")

    def _height(self, theirs: str, rows: int) -> int:
        """How many rows their tensor has, if ours has `rows`."""
        model = self.model
        if _is(QKV, theirs):
            return (model.heads + 2 * model.key_heads) * model.head_width
        if _is(FC1, theirs) and model.gated:
            return 2 * rows
        if theirs in (EMBEDDING, *TIED_COPIES):  # of which `model.vocab_size` may drop the padding
            return max(rows, self.tensors[theirs].shape[0])
        return rows

    def _rows(self, name: str, theirs: str, count: int) -> Rows:
        """For each of the `count` rows of our tensor, its number in theirs."""
        module, blocks = name.split(".")[-2], self.tensors[theirs].blocks
        rows = np.arange(self._height(theirs, count))
        if _is(QKV, theirs):
            rows = self._heads(rows, ("query", "key", "value").index(module), theirs).flatten()
        elif len(rows) == 2 * count and _is(FC1, theirs):
            rows = rows.reshape(blocks, 2, -1)[:, ("gate", "up").index(module)].flatten()
        if module in ("query", "key", "query_norm", "key_norm") and self._is_interleaved():
            # Megatron then rotates features 2i and 2i + 1 together, and we i and i + n / 2.
            heads, width = rows.reshape(-1, self.model.head_width), self.model.rotary_width
            rows = np.hstack([heads[:, :width:2], heads[:, 1:width:2], heads[:, width:]]).flatten()
        return rows

    def _heads(self, rows: Rows, part: int, theirs: str) -> Rows:
        """The rows of the queries, the keys or the values, as `part` is 0, 1 or 2."""
        model = self.model
        if self.version < 2 and "query_key_value" in theirs:
            if model.key_heads != model.heads:
                raise InputError(f"checkpoint_version={self.version} had no grouped queries")
            if self.version < 1:
                return rows.reshape(self.tensors[theirs].blocks, 3, -1)[:, part]
            return rows.reshape(-1, 3)[:, part]
        groups = rows.reshape(model.key_heads, -1, model.head_width)  # queries, a key and a value
        return (groups[:, :-2], groups[:, -2], groups[:, -1])[part]

    def _is_interleaved(self) -> bool:
        return bool(self.args.get("rotary_interleaved")) and self.model.family.rotary

    def _check_tied(self, copy: str) -> None:
        """Compare a sample of the rows, as every rank of a large job runs this."""
        height, width = self.tensors[EMBEDDING].shape
        rows = np.arange(0, height, math.ceil(height / COMPARED_ROWS))
        samples = torch.empty(2, len(rows), width)
        for name, sample in zip((EMBEDDING, copy), samples, strict=True):
            _gather(name, self.tensors[name], rows, (range(width),), sample)
        if not torch.equal(*samples):
            raise InputError(
                f"its {copy} differs from the embedding, though it wasn't trained with "
                "untie_embeddings_and_output_weights"
            )


def _is(patterns: Sequence[str], name: str) -> bool:
    return name.endswith(tuple(p.format(leaf) for p in patterns for leaf in ("weight", "bias")))


def _gather(name: str, tensor: ShardedTensor, rows: Rows, columns: Box, out: Tensor) -> None:
    """Fill `out` with these `rows` and `columns` of `tensor`. Nothing else of it is read."""
    filled = 0
    for piece in tensor.pieces:
        held, common = piece.box[0], overlap(piece.box[1:], columns)
        (wanted,) = np.nonzero((rows >= held.start) & (rows < held.stop))
        if len(wanted) and all(common):
            values = _read(name, piece, (rows[wanted] - held.start, *within(common, piece.box[1:])))
            out[(slice(None), *within(common, columns))][torch.from_numpy(wanted)] = values.to(out)
            filled += values.numel()
    if filled != out.numel():
        raise InputError(f"it holds only a part of {name}")


def _read(name: str, piece: Piece, index: tuple[Rows | slice, ...]) -> Tensor:
    stored = piece.values
    if isinstance(stored, SavedBytes):
        if (found := tensor_in(read_torch_save(*stored))) is None:
            raise InputError(f"its {name} is not a plain floating-point tensor; is it quantized?")
        stored = found
    storage, size = stored.storage, stored.storage.item_bytes
    with reading(storage.file):
        start, strides = storage.start + stored.offset * size, [n * size for n in stored.stride]
        # As integers, since NumPy has no bfloat16. It checks the bounds, and needs no alignment.
        bits: NDArray[np.integer] = np.ndarray(
            stored.shape, f"<i{size}", mapped(storage.file), start, strides
        )
        bits = bits.reshape(piece.layers, *map(len, piece.box))[piece.layer][index]
    dtype = getattr(torch, FLOAT_STORAGES[storage.kind])
    return torch.from_numpy(np.ascontiguousarray(bits)).view(dtype)
