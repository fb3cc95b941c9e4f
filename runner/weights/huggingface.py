"""Reading a built-in family's tensors from the files of a Hugging Face model."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from runner.checkpoint.tensors import TensorSlice
from runner.config.model import ModelConfig
from runner.errors import InputError, amended
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import (
    embedding_names,
    is_left_out,
    is_of_another_part,
    links_of,
    plain_name,
)
from runner.weights.readers import SafetensorsWeights

log = logging.getLogger(__name__)

FLOATS = ("F16", "BF16", "F32", "F64")


class PretrainedWeights(SafetensorsWeights):
    """Tensors as `transformers` has them: renamed, and some of them fused, split or transposed."""

    def __init__(self, files: Iterable[Path], model: ModelConfig) -> None:
        with amended(advice="Fetch it again"):
            super().__init__(files, str(model.pretrained))
        self.model = model
        self.stored = {plain_name(name): stored for name, stored in self.stored.items()}
        # A file holds a tied tensor under any of its names, and an untied head may equal it.
        usual, *self.tied_names = map(plain_name, embedding_names(model))
        for name in self.tied_names:
            if name in self.stored:
                self.stored.setdefault(usual, self.stored[name])
        if model.encoder_decoder and usual in self.stored:
            self.stored.setdefault("lm_head.weight", self.stored[usual])
        self.embedding = self.stored.get(usual)

    def holds(self, name: str) -> bool:
        links = links_of(self.model, name)
        return any(plain_name(link.name) in self.stored for link in links)

    def read(self, name: str, part: TensorSlice) -> None:
        for link in links_of(self.model, name):
            values, box, rows = part.values, part.box, part.shape[0]
            if link.expert is not None:
                if link.expert not in box[0]:
                    continue
                values, box, rows = values[link.expert - box[0].start], box[1:], part.shape[1]
            if not values.numel():
                continue
            stored, heights = self.stored[plain_name(link.name)], link.heights(rows)
            height, others = heights[link.part], sum(heights) - heights[link.part]
            columns = [slice(indices.start, indices.stop) for indices in box[1:]]
            for group in range(box[0].start // height, -(-box[0].stop // height)):
                top = max(box[0].start, group * height)
                bottom = min(box[0].stop, (group + 1) * height)
                shift = group * others + sum(heights[: link.part])  # the other parts' rows
                index = slice(top + shift, bottom + shift), *columns
                block = stored[index[::-1]].T if link.transposed else stored[index]
                values[top - box[0].start : bottom - box[0].start] = block

    def finish(self) -> None:
        super().finish()
        if names := [name for name in self.stored if is_of_another_part(self.model, name)]:
            parts = sorted({re.sub(r"\.(?!\d).*", ".*", name) for name in names})
            log.info(
                "only the text model is built and exported, so %d tensors are left out: %s",
                len(names),
                ", ".join(parts),
            )

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse files that hold more or less than the model whose tensors have these `shapes`."""
        unused = {name for name in self.stored if not is_left_out(self.model, name)}
        for name, shape in shapes.items():
            if not (links := links_of(self.model, name)):
                raise InputError(f"it has nothing to fill your model's {name} with")
            for link in links:
                self._check_link(link, list(shape))
                unused.discard(plain_name(link.name))
        for name in unused.intersection(self.tied_names):
            if self.stored[name] is not self.embedding:
                assert self.embedding is not None
                if not torch.equal(self.stored[name][:], self.embedding[:]):
                    raise InputError(
                        f"{name} differs from the embedding, though tie_word_embeddings is true"
                    )
        if extra := sorted(unused.difference(self.tied_names)):
            raise InputError(f"the model has no place for its {extra[0]} ({len(extra)} in all)")

    def _check_link(self, link: Link, shape: list[int]) -> None:
        if (stored := self.stored.get(plain_name(link.name))) is None:
            raise InputError(f"its weights lack {link.name}")
        rows, *rest = shape if link.expert is None else shape[1:]
        shape = [link.their_rows(rows), *rest]
        if link.transposed:
            shape.reverse()
        if stored.get_shape() != shape:
            raise InputError(
                f"{link.name} has shape {stored.get_shape()}, but its config makes it {shape}"
            )
        if stored.get_dtype() not in FLOATS:
            raise InputError(f"{link.name} is quantized to {stored.get_dtype()}")
