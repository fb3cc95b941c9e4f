"""Converting adapters to and from PEFT's tensors.

Where `transformers` fuses Q, K and V, PEFT has one A, which our three layers share, and one B,
whose rows are ordered as the fused weight's.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from runner.checkpoint.exporting import fuse
from runner.checkpoint.peft_folder import ADAPTER_WEIGHTS, PeftFolder
from runner.checkpoint.peft_names import PREFIX, link_of, their_module
from runner.checkpoint.tensors import Part
from runner.config.model import ModelConfig
from runner.data.tokenizers.repository import without_revision
from runner.models.huggingface.architecture import Link
from runner.parallel.lora import is_adapter
from runner.parallel.placement import whole, within


def as_peft_has_them(
    model: ModelConfig, factors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """A part of a fused layer that has no adapter gets a B of zeros."""
    for theirs, parts in _by_their_module(model, adapted_modules(factors)).items():
        first, link = parts[0]
        matrices = [torch.zeros_like(factors[f"{first}.lora_B"])] * link.parts
        for module, other in parts:
            matrices[other.part] = factors[f"{module}.lora_B"]
        yield f"{PREFIX}{theirs}.lora_A.weight", factors[f"{first}.lora_A"]
        yield f"{PREFIX}{theirs}.lora_B.weight", fuse(matrices, link)


def adapter_config(
    model: ModelConfig, adapted: Iterable[str], linears: Iterable[str], base: str | None
) -> dict[str, Any]:
    """The fields of adapter_config.json, where `adapted` are those of `linears` with adapters."""
    chosen = _by_their_module(model, adapted)
    endings = {name.rpartition(".")[2] for name in chosen}
    # PEFT takes a name's ending for all modules that have it, experts included.
    meant = {n for n in _by_their_module(model, linears) if n.rpartition(".")[2] in endings}
    targets = endings if meant == chosen.keys() and not model.moe.experts else chosen
    name = base and without_revision(base)
    alpha = model.lora.alpha
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if model.encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": None if base is None or base == name else base.rpartition("@")[2],
        "r": model.lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "fan_in_fan_out": any(link.transposed for parts in chosen.values() for _, link in parts),
        "inference_mode": True,
    }


def adapted_modules(tensors: Iterable[str]) -> list[str]:
    return [name.removesuffix(".lora_B") for name in tensors if name.endswith(".lora_B")]


class PeftWeights:
    """An adapter's tensors by our names. Reading any other tensor leaves it as it is."""

    def __init__(self, folder: PeftFolder, model: ModelConfig) -> None:
        self.model, self.stored = model, load_file(folder.file(ADAPTER_WEIGHTS))

    def read(self, name: str, part: Part) -> None:
        if not is_adapter(name):
            return
        module, _, factor = name.rpartition(".")
        link = link_of(self.model, module)
        assert link is not None
        values = self.stored[f"{PREFIX}{their_module(self.model, module)}.{factor}.weight"]
        if factor == "lora_B":
            owners = fuse([torch.full(part.shape[:1], i) for i in range(link.parts)], link)
            values = values[owners == link.part]
        part.values.copy_(values[within(part.box, whole(part.shape))])


def _by_their_module(
    model: ModelConfig, modules: Iterable[str]
) -> dict[str, list[tuple[str, Link]]]:
    grouped = defaultdict(list)
    for module in modules:
        link = link_of(model, module)
        assert link is not None, f"transformers has nothing like {module}"
        grouped[link.name.removesuffix(".weight")].append((module, link))
    return grouped
