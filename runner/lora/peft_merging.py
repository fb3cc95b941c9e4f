"""Merging a PEFT adapter that is more than plain LoRA into its base, as each weight is read.

A tensor that the adapter changes is made whole, in PEFT's order: the saved copy or else the base's,
then any trained token rows, then the low-rank product, then DoRA's magnitudes.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from runner.checkpoint.loading import Weights
from runner.checkpoint.tensors import Part
from runner.config.model import ModelConfig
from runner.distributed.placement import overlap, whole, within
from runner.lora.peft_folder import ADAPTER_WEIGHTS, FACTORS, PeftFolder, Saved
from runner.lora.peft_names import EMBEDDING, HEAD, THEIR_HEAD
from runner.lora.peft_tensors import own_rows
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import links_of, plain_name

Shapes = Mapping[str, tuple[int, ...]]


class PeftChanges:
    """What the adapter does to `model`, whose tensors have `shapes`, or `base_shapes` without it.

    The two differ where the adapter unties the head or resizes the vocabulary.
    """

    def __init__(
        self, folder: PeftFolder, model: ModelConfig, shapes: Shapes, base_shapes: Shapes
    ) -> None:
        self.folder, self.model, self.config = folder, model, folder.config()
        self.shapes, self.base_shapes = shapes, base_shapes
        self.by_tensor: dict[str, tuple[Link, Saved]] = {}
        saved = folder.saved()
        for name in shapes:
            links = links_of(model, name)
            if len(links) == 1 and links[0].expert is None:
                module, _, kind = plain_name(links[0].name).rpartition(".")
                if (found := saved.get(module)) and (own := found.of(kind)).tensors:
                    self.by_tensor[name] = links[0], own

    def check(self) -> None:
        """Refuse an adapter with a tensor that is left over, missing or of the wrong shape."""
        stored, used = self.folder.shapes(), set[str]()
        for name, (link, saved) in self.by_tensor.items():
            for role, shape in self._expected(name, link, saved).items():
                if (theirs := saved.tensors.get(role)) is None:
                    raise self.folder.error(f"it lacks the {role} of {saved.module}")
                if stored[theirs] != shape:
                    raise self.folder.error(
                        f"{theirs} has shape {stored[theirs]}, but {shape} on this base"
                    )
                used.add(theirs)
        if self.model.tied and (head := self.folder.saved().get(THEIR_HEAD)):
            used.update(head.tensors.values())  # a second copy of the embedding's
        if extra := sorted(stored.keys() - used):
            raise self.folder.error(
                f"this model has no place for its {extra[0]} ({len(extra)} in all)"
            )
        for name in self.shapes:
            is_saved = name in self.by_tensor and "whole" in self.by_tensor[name][1].tensors
            if not is_saved and self.base_shapes[self._in_base(name)] != self.shapes[name]:
                raise self.folder.error(f"it resizes the vocabulary, but lacks {name}")

    def changes(self, name: str) -> bool:
        return name in self.by_tensor or name not in self.base_shapes

    def merged(self, name: str, base: Weights) -> Tensor:
        """The whole tensor `name`, in fp32."""
        if name not in self.by_tensor:
            return self._from_base(name, base)
        link, saved = self.by_tensor[name]
        tensors = {role: self._file.get_tensor(n).float() for role, n in saved.tensors.items()}
        if (copy := tensors.get("whole")) is None:
            weight = self._from_base(name, base)
        else:
            weight = own_rows(copy.T if link.transposed else copy, link)
        if "token_rows" in tensors:
            weight[self.config.token_indices(saved.module)] = tensors["token_rows"]
        scale, magnitude = self.config.scale(saved.module), tensors.get("magnitude")
        if "lora_A" in tensors:
            weight.addmm_(own_rows(tensors["lora_B"], link), tensors["lora_A"], alpha=scale)
            if magnitude is not None:
                weight *= (own_rows(magnitude, link) / weight.norm(dim=1))[:, None]
        elif "lora_embedding_A" in tensors:
            weight.addmm_(tensors["lora_embedding_A"].T, tensors["lora_embedding_B"].T, alpha=scale)
            if magnitude is not None:
                weight *= magnitude / weight.norm(dim=0)
        return weight

    def _expected(self, name: str, link: Link, saved: Saved) -> dict[str, list[int]]:
        """The shape of each tensor that belongs with those that `saved` has."""
        rows, *rest = self.shapes[name]
        rows, rank, expected = rows * link.parts, self.config.rank(saved.module), {}
        if "whole" in saved.tensors:
            expected["whole"] = [*rest, rows] if link.transposed else [rows, *rest]
        if "token_rows" in saved.tensors:
            if max(ids := self.config.token_indices(saved.module), default=0) >= rows:
                raise self.folder.error(f"it trains token {max(ids)}, which this base lacks")
            expected["token_rows"] = [len(ids), *rest]
        if saved.tensors.keys() & FACTORS:
            expected |= {"lora_A": [rank, *rest], "lora_B": [rows, rank]}
            expected |= {"magnitude": [rows]} if self.config.use_dora else {}
        elif saved.tensors.keys() & {"lora_embedding_A", "lora_embedding_B"}:
            expected |= {"lora_embedding_A": [rank, rows], "lora_embedding_B": [*rest, rank]}
            expected |= {"magnitude": rest} if self.config.use_dora else {}
        return expected

    def _in_base(self, name: str) -> str:
        return EMBEDDING if name == HEAD and name not in self.base_shapes else name

    def _from_base(self, name: str, base: Weights) -> Tensor:
        shape = self.shapes[name]
        base.read(self._in_base(name), Part(values := torch.empty(shape), whole(shape), shape))
        return values

    @functools.cached_property
    def _file(self) -> Any:
        return safe_open(self.folder.file(ADAPTER_WEIGHTS), "pt")


@dataclass(frozen=True)
class PeftMergedWeights:
    """`checked` is `base` behind a fingerprint, and so is read by exactly the parts asked for."""

    changes: PeftChanges
    base: Weights
    checked: Weights

    def read(self, name: str, part: Part) -> None:
        if not self.changes.changes(name):
            self.checked.read(name, part)
            return
        if shape := self.changes.base_shapes.get(name):
            box = overlap(part.box, whole(shape))
            if all(box):  # a grown vocabulary has rows that the base lacks
                values = part.values[within(box, part.box)]
                self.checked.read(name, replace(part, values=values, box=box, shape=shape))
        merged = self.changes.merged(name, self.base)
        part.values.copy_(merged[within(part.box, whole(part.shape))])
