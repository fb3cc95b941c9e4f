"""Reading and writing the files of a model that runs `transformers`' own class.

A file may hold a tensor under another name than the class has for it, or in pieces: Mixtral's has a
matrix for each expert, and its class a stack of them. `transformers` keeps a table of those
conversions. Here they run on one tensor at a time, so that no rank holds the whole model.
"""

import copy
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from runner.checkpoint.tensors import TensorSlice
from runner.config.model import ModelConfig
from runner.distributed.placement import whole, within
from runner.errors import InputError, amended
from runner.models.fallback.building import bare_model, their_names
from runner.models.fallback.configs import one_line
from runner.models.huggingface.conversion import NOT_WEIGHTS
from runner.weights.exporting import Named, rounded
from runner.weights.huggingface import FLOATS
from runner.weights.readers import SafetensorsWeights, read_whole
from runner.weights.source import Weights

log = logging.getLogger(__name__)

# The parts of a multimodal folder that a class for text alone has no place for.
OTHER_MODALITIES = re.compile(r"(^|\.)(vis(ion|ual)|audio|multi_modal|embed_(vision|audio)|vq)")


class FallbackWeights(SafetensorsWeights):
    """The files' tensors, as the `state_dict` of the class has them."""

    def __init__(self, files: Iterable[Path], model: ModelConfig) -> None:
        with amended(advice="Fetch it again"):
            super().__init__(files, str(model.pretrained))
        self._network, self._names = bare_model(model), their_names(model)
        self._tensors = self._network.state_dict(keep_vars=True)
        # By the class's names: the tensor in the files, or else the conversion that gives it.
        self._renamed: dict[str, str] = {}
        self._converted: dict[str, tuple[str, torch.Size]] = {}
        self._conversions: dict[str, tuple[WeightConverter, list[tuple[str, str]]]] = {}
        self._unplaced: list[str] = []
        self._place_stored_tensors()
        self._convert = functools.lru_cache(maxsize=1)(self._convert_stored)

    def holds(self, name: str) -> bool:
        return self._found(name) is not None

    def read(self, name: str, part: TensorSlice) -> None:
        theirs = self._found(name)
        if theirs in self._renamed:
            super().read(self._renamed[theirs], part)
        elif theirs is not None:
            tensor = self._convert(self._converted[theirs][0])[theirs]
            part.values.copy_(tensor[within(part.box, whole(part.shape))])

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuse files that hold more or less than the model whose tensors have these `shapes`."""
        for name, shape in shapes.items():
            if (theirs := self._found(name)) is None:
                raise InputError(f"its weights lack {self._names.get(name, name)}")
            if (stored := self._shape(theirs)) != list(shape):
                raise InputError(f"{theirs} has shape {stored}, but its config makes it {[*shape]}")
            is_float = theirs in self._renamed and self._tensors[theirs].is_floating_point()
            if is_float and (dtype := self.stored[self._renamed[theirs]].get_dtype()) not in FLOATS:
                raise InputError(f"{theirs} is quantized to {dtype}")
        ignored = [*(self._network._keys_to_ignore_on_load_unexpected or ()), r"position_ids$"]
        unplaced = [name for name in self._unplaced if not NOT_WEIGHTS.fullmatch(name)]
        for name in unplaced:
            if not any(re.search(pattern, name) for pattern in (OTHER_MODALITIES, *ignored)):
                raise InputError(f"the model has no place for its {name} ({len(unplaced)} in all)")
        if unplaced:
            log.info(
                "as in transformers, %s leaves out %d tensors of %s, such as %s",
                *(type(self._network).__name__, len(unplaced), self.path, unplaced[0]),
            )

    def _place_stored_tensors(self) -> None:
        table = get_model_conversion_mapping(self._network)
        renamings = [each for each in table if isinstance(each, WeightRenaming)]
        converters = [each for each in table if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        where = self._network.base_model_prefix, self._tensors
        for stored in sorted(self.stored, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, *where)
            if name not in self._tensors and stored in self._tensors:
                name, pattern = stored, None
            if name not in self._tensors:
                self._unplaced.append(name)
            elif pattern is None:
                self._renamed[name] = stored
            else:
                _, inputs = self._conversions.setdefault(name, (by_pattern[pattern], []))
                inputs.append((stored, pattern))
        for first in self._conversions:  # a conversion may give several tensors
            results = self._apply(first, lambda x: torch.empty(x.get_shape(), device="meta"))
            self._converted |= {name: (first, tensor.shape) for name, tensor in results.items()}

    def _convert_stored(self, first: str) -> dict[str, Tensor]:
        return self._apply(first, lambda stored: stored[...])

    def _apply(self, first: str, load: Callable[[Any], Tensor]) -> dict[str, Tensor]:
        converter, inputs = self._conversions[first]
        converter = copy.deepcopy(converter)
        for stored, pattern in inputs:
            converter.add_tensor(first, stored, pattern, load(self.stored[stored]))  # type: ignore[arg-type]
        try:
            results = converter.convert(first, model=self._network, config=self._network.config)
        except Exception as error:  # the library raises many kinds
            raise InputError(f"its tensors don't make up {first} ({one_line(error)})") from error
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def _found(self, name: str) -> str | None:
        """The class's name for our tensor `name`. A tied one may be stored under any name."""
        if (theirs := self._names.get(name)) is None:
            return None
        tied = (other for other, x in self._tensors.items() if x is self._tensors[theirs])
        known = itertools.chain([theirs], tied)
        return next((n for n in known if n in self._renamed or n in self._converted), None)

    def _shape(self, theirs: str) -> list[int]:
        if theirs in self._renamed:
            return list(self.stored[self._renamed[theirs]].get_shape())
        return list(self._converted[theirs][1])


def exported_by_block(
    weights: Weights, declared: Mapping[str, Tensor], model: ModelConfig, dtype: str
) -> Iterator[tuple[str, Tensor]]:
    """The `declared` tensors as `save_pretrained` writes them, with one block's in memory."""
    network, names = bare_model(model), their_names(model)
    in_fp32 = [*model.family.fp32_weights]
    in_fp32 += [f"*{part}*" for part in network._keep_in_fp32_modules_strict]

    def tensors(ours: Iterable[str]) -> Named:
        for name in ours:
            theirs = network.all_tied_weights_keys.get(names[name], names[name])
            tensor = read_whole(weights, name, declared[name].shape, declared[name].dtype)
            yield theirs, rounded(theirs, tensor, dtype, in_fp32)

    by_block: dict[str, list[str]] = {}
    for name in declared:
        block = re.match(r".*?\.\d+\.", name)
        by_block.setdefault(block[0] if block else "", []).append(name)
    for ours in by_block.values():
        for name, tensor in revert_weight_conversion(network, dict(tensors(ours))).items():
            yield name, tensor.clone(memory_format=torch.contiguous_format)  # it may be a view
