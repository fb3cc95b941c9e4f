"""Reading a pretrained model's safetensors files, slice by slice.

The mean of several checkpoints' weights.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from runner.checkpoint.loading import CheckpointWeights
from runner.checkpoint.manifest import DamagedError
from runner.checkpoint.tensors import TensorSlice
from runner.config.model import ModelConfig
from runner.errors import InputError
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import NOT_WEIGHTS, embedding_names, links_of, plain_name


@dataclass(frozen=True)
class AveragedWeights:
    """Each element is summed in float64, in the members' order, so the layout changes no bit."""

    members: Sequence[CheckpointWeights]

    def read(self, name: str, part: TensorSlice) -> None:
        if not part.values.is_floating_point():  # such as a counter in a user's layer
            _read(self.members[-1], name, part)
            return
        dtype = torch.promote_types(part.values.dtype, torch.float32)
        values = torch.empty(part.values.shape, dtype=dtype, device="cpu")
        total = torch.zeros_like(values, dtype=torch.float64)
        for member in self.members:
            _read(member, name, replace(part, values=values))
            total += values
        # Through fp32, so that a half-precision model equals one loaded from the exported average.
        part.values.copy_(values.copy_(total.div_(len(self.members))))


def _read(member: CheckpointWeights, name: str, part: TensorSlice) -> None:
    try:
        member.read(name, part)
    except DamagedError as error:
        raise InputError(
            f"{member.checkpoint.folder} is damaged: {error}; leave it out of checkpoint.load"
        ) from error


FLOATS = ("F16", "BF16", "F32", "F64")


class PretrainedWeights:
    """The tensors of `files` by our names. They are memory-mapped, and read by the slice."""

    def __init__(self, files: Iterable[Path], model: ModelConfig) -> None:
        self.model = model
        self.stored: dict[str, Any] = {}
        for file in files:
            try:
                opened: Any = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                raise self._error(f"{file} can't be read ({error}); fetch it again") from error
            self.stored |= {plain_name(name): opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        # A file holds a tied tensor under any of its names, and an untied head may equal it.
        usual, *self.tied_names = map(plain_name, embedding_names(model))
        for name in (usual, *self.tied_names):
            if name in self.stored:
                self.stored.setdefault(usual, self.stored[name])
        if model.encoder_decoder and usual in self.stored:
            self.stored.setdefault("lm_head.weight", self.stored[usual])
        self.embedding = self.stored.get(usual)

    def read(self, name: str, part: TensorSlice) -> None:
        """Fill `part` of our tensor `name`."""
        for link in links_of(self.model, name):
            values, box, rows = part.values, part.box, part.shape[0]
            if link.expert is not None:
                if link.expert not in box[0]:
                    continue
                values, box, rows = values[link.expert - box[0].start], box[1:], part.shape[1]
            if not values.numel():
                continue
            stored, height = self.stored[plain_name(link.name)], rows // link.groups
            columns = [slice(indices.start, indices.stop) for indices in box[1:]]
            for group in range(box[0].start // height, -(-box[0].stop // height)):
                top = max(box[0].start, group * height)
                bottom = min(box[0].stop, (group + 1) * height)
                shift = (group * (link.parts - 1) + link.part) * height  # the other parts' rows
                index = slice(top + shift, bottom + shift), *columns
                block = stored[index[::-1]].T if link.transposed else stored[index]
                values[top - box[0].start : bottom - box[0].start] = block

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse files that don't hold exactly the model whose tensors have these `shapes`."""
        unused = {name for name in self.stored if not NOT_WEIGHTS.fullmatch(name)}
        for name, shape in shapes.items():
            if not (links := links_of(self.model, name)):
                raise self._error(f"it has nothing to fill your model's {name} with")
            for link in links:
                self._check_link(link, list(shape))
                unused.discard(plain_name(link.name))
        for name in unused.intersection(self.tied_names):
            if self.stored[name] is not self.embedding:
                assert self.embedding is not None
                if not torch.equal(self.stored[name][:], self.embedding[:]):
                    raise self._error(
                        f"{name} differs from the embedding, though tie_word_embeddings is true"
                    )
        if extra := sorted(unused.difference(self.tied_names)):
            raise self._error(f"the model has no place for its {extra[0]} ({len(extra)} in all)")

    def _check_link(self, link: Link, shape: list[int]) -> None:
        if (stored := self.stored.get(plain_name(link.name))) is None:
            raise self._error(f"its weights lack {link.name}")
        rows, *rest = shape if link.expert is None else shape[1:]
        shape = [rows * link.parts, *rest]
        if link.transposed:
            shape.reverse()
        if stored.get_shape() != shape:
            raise self._error(
                f"{link.name} has shape {stored.get_shape()}, but its config makes it {shape}"
            )
        if stored.get_dtype() not in FLOATS:
            raise self._error(f"{link.name} is quantized to {stored.get_dtype()}")

    def _error(self, problem: str) -> InputError:
        return InputError(f"model.pretrained={self.model.pretrained}: {problem}")
