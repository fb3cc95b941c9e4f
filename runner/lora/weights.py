"""The `Weights` that LoRA's sources open. Each wraps others, and adds one thing as it is read.

MergedWeights           for an export: W + scale * B @ A
  OverlaidWeights       chooses between these two by the tensor's name
    BaseWeights         any source's weights, fingerprinted
    the adapters        a checkpoint's, `PeftWeights` or `InitialWeights`
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from runner.checkpoint.tensors import TensorSlice
from runner.config.lora import BaseRecord
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.distributed.placement import overlap, placement_of, whole, within
from runner.errors import InputError, amended
from runner.lora.layers import LORA, is_adapter
from runner.lora.peft_tensors import PeftChanges
from runner.models.describe import declared_tensors, describe, global_names, named_tensors
from runner.weights.extended import is_named_new
from runner.weights.fingerprint import fingerprint_of, read_with_checksum
from runner.weights.readers import read_whole
from runner.weights.source import Weights


class OverlaidWeights(Weights):
    """`adapters` has rows for `tokens`. Those of any further `model.lora.tokens` start at zero."""

    def __init__(
        self,
        base: "BaseWeights",
        adapters: Weights,
        config: Config,
        tokens: Sequence[int],
        keep_base: Callable[[], None] | None,
    ) -> None:
        self.base, self.adapters, self.config = base, adapters, config
        self.checkpoint, self.keep_base = adapters.checkpoint, keep_base
        self.stored_rows = [config.model.lora.token_ids.index(token) for token in tokens]

    def read(self, name: str, part: TensorSlice) -> None:
        # A checkpoint also has the new parameters, and the buffers, which training may change.
        if name in self.base.frozen or not (is_adapter(name) or self.checkpoint):
            self.base.read(name, part)
        elif name.endswith(".lora_tokens") and len(self.stored_rows) < part.shape[0]:
            rows = torch.zeros(part.shape)
            if stored := self.stored_rows:
                rows[stored] = read_whole(self.adapters, name, (len(stored), part.shape[1]))
            part.fill_from(rows)
        else:
            self.adapters.read(name, part)

    def finish(self) -> None:
        self.base.finish()
        if self.keep_base is not None:  # only now that it is known to be the right one
            self.keep_base()
        self.adapters.finish()

    def manifest_fields(self) -> dict[str, Any]:
        """A checkpoint gets the oldest format that can hold it, so earlier releases read it."""
        is_plain = not (self.base.record.adapter or self.config.model.lora.token_ids)
        return self.base.manifest_fields() | {"format_version": 3 if is_plain else 4}


class BaseWeights(Weights):
    """The `stored` weights with any `changes`. The `ranks` together read each element once."""

    def __init__(
        self,
        stored: Weights,
        changes: PeftChanges | None,
        record: BaseRecord,
        advice: str,
        config: Config,
        ranks: Group,
    ) -> None:
        self.stored, self.changes, self.advice, self.ranks = stored, changes, advice, ranks
        tensors = declared_tensors(config, [LORA])
        frozen = (name for name, tensor in tensors.items() if placement_of(tensor).frozen_base)
        self.frozen = {name for name in frozen if not is_named_new(name, config)}
        self.record, self.checksums = record, dict[str, int]()

    def read(self, name: str, part: TensorSlice) -> None:
        with amended(advice=self.advice):
            if self.changes is None or not self.changes.affects(name):
                self._read_stored(name, part)
                return
            if shape := self.changes.base_shapes.get(name):  # read only for the fingerprint
                box = overlap(part.box, whole(shape))
                if all(box):  # a grown vocabulary has rows that the base lacks
                    self._read_stored(
                        name, TensorSlice(part.values[within(box, part.box)], box, shape)
                    )
            part.fill_from(self.changes.merged(name, self.stored))

    def finish(self) -> None:
        self.stored.finish()
        found = fingerprint_of(self.checksums, self.ranks)
        with amended(advice=self.advice):
            if (expected := self.record.fingerprint) not in (None, found):
                raise InputError(
                    f"{self.record} is another base: the fingerprint of its weights is {found}, "
                    f"not {expected}"
                )
        self.record = self.record.model_copy(update={"fingerprint": found})

    def manifest_fields(self) -> dict[str, Any]:
        unused = None if self.record.adapter else {"adapter"}  # which format 3 doesn't have
        return {"base": self.record.model_dump(mode="json", exclude=unused)}

    def _read_stored(self, name: str, part: TensorSlice) -> None:
        if name in self.frozen:
            self.checksums[name] = read_with_checksum(self.stored, name, part)
        else:
            self.stored.read(name, part)


class MergedWeights(Weights):
    """The base's tensors in `overlaid`, each with what its adapter adds."""

    def __init__(self, overlaid: Weights, config: Config) -> None:
        self.overlaid, self.lora, self.checkpoint = overlaid, config.model.lora, overlaid.checkpoint
        layers = describe(config, transforms=[LORA])
        self.tensors, self.names = dict(named_tensors(layers)), global_names(layers)
        self.modules: dict[str, str] = {}  # the module with each weight's adapter or token rows
        for path in filter(is_adapter, self.tensors):
            module, _, kind = path.rpartition(".")
            weight = self.tensors[f"{module}.weight"]
            name, *others = (other for other, tensor in self.tensors.items() if tensor is weight)
            if others and kind != "lora_tokens":
                raise InputError(
                    f"{name} and {others[0]} are one weight, so an adapter on one of them "
                    "can't be merged"
                )
            self.modules[name] = module

    def read(self, name: str, part: TensorSlice) -> None:
        self.overlaid.read(name, part)
        if (module := self.modules.get(name)) is None:
            return
        (rows, columns), device = within(part.box, whole(part.shape)), part.values.device
        if f"{module}.lora_tokens" in self.tensors:
            ids, offsets = torch.tensor(self.lora.token_ids), self._whole(f"{module}.lora_tokens")
            own = (ids >= rows.start) & (ids < rows.stop)
            part.values[ids[own] - rows.start] += offsets[own, columns].to(device)
        else:
            a = self._whole(f"{module}.lora_A")
            b = self._whole(f"{module}.lora_B") * (self.lora.alpha / self.lora.rank)
            part.values.add_((b[rows] @ a[:, columns]).to(device))

    def finish(self) -> None:
        self.overlaid.finish()

    def _whole(self, path: str) -> torch.Tensor:
        tensor = self.tensors[path]
        return read_whole(self.overlaid, self.names[tensor], tensor.shape, tensor.dtype)
