"""Converting adapters to and from PEFT's tensors.

Where `transformers` fuses Q, K and V, PEFT has one A, which our three layers share, and one B,
whose rows are ordered as the fused weight's. Of a trained token, PEFT saves the row itself, and we
what is added to the base's.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from runner.checkpoint.loading import Weights
from runner.checkpoint.tensors import Part
from runner.config.model import ModelConfig
from runner.distributed.placement import whole, within
from runner.lora.layers import is_adapter
from runner.lora.peft_folder import ADAPTER_WEIGHTS, PeftFolder
from runner.lora.peft_names import (
    EMBEDDING,
    HEAD,
    PREFIX,
    link_of,
    their_module,
    their_tables,
)
from runner.models.huggingface.architecture import Link
from runner.tokenizers.repository import without_revision
from runner.weights.exporting import fuse

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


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


def token_rows_of(model: ModelConfig, base: Weights) -> dict[str, Tensor]:
    """The base's rows of `model.lora.tokens`, by the name of the tensor that is added to them."""
    if not (ids := model.lora.token_ids):
        return {}
    shape, found = (model.vocabulary, model.hidden), {}
    for weight in _tables(model):
        found[_offsets_name(weight)] = rows = torch.empty(len(ids), model.hidden)
        for shift, run in itertools.groupby(range(len(ids)), lambda place: ids[place] - place):
            places = list(run)  # of consecutive ids, which take one read
            start, stop = places[0], places[-1] + 1
            box = range(start + shift, stop + shift), range(model.hidden)
            base.read(weight, Part(rows[start:stop], box, shape))
    return found


def token_rows_for_peft(
    model: ModelConfig, trained: Mapping[str, Tensor], base_rows: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for weight, theirs in _tables(model).items() if base_rows else ():
        name = _offsets_name(weight)
        yield f"{PREFIX}{theirs}.{TOKEN_ROWS}", base_rows[name] + trained[name]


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
    alpha, ids = model.lora.alpha, model.lora.token_ids
    indices = ids if model.tied else dict.fromkeys(their_tables(model).values(), ids)
    return ({"trainable_token_indices": indices} if ids else {}) | {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if model.encoder_decoder else "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": None if base is None or base == name else base.rpartition("@")[2],
        "r": model.lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": model.lora.dropout,
        "bias": "none",
        "target_modules": sorted(targets),
        "fan_in_fan_out": any(link.transposed for parts in chosen.values() for _, link in parts),
        "inference_mode": True,
    }


def adapted_modules(tensors: Iterable[str]) -> list[str]:
    return [name.removesuffix(".lora_B") for name in tensors if name.endswith(".lora_B")]


class PeftWeights:
    """An adapter's tensors by our names. Reading any other tensor leaves it as it is."""

    def __init__(
        self, folder: PeftFolder, model: ModelConfig, base_rows: Mapping[str, Tensor]
    ) -> None:
        """`base_rows` are `token_rows_of` the base."""
        self.model, self.stored = model, load_file(folder.file(ADAPTER_WEIGHTS))
        self.offsets = {name: torch.zeros_like(rows) for name, rows in base_rows.items()}
        for weight, saved in folder.tables(model).items():
            if (name := _offsets_name(weight)) in base_rows:
                ids = folder.config().token_indices(saved.module)
                places = [*map(model.lora.token_ids.index, ids)]
                rows = self.stored[saved.tensors["token_rows"]]
                self.offsets[name][places] = rows.float() - base_rows[name][places]

    def read(self, name: str, part: Part) -> None:
        if not is_adapter(name):
            return
        index = within(part.box, whole(part.shape))
        if name in self.offsets:
            part.values.copy_(self.offsets[name][index])
            return
        module, _, factor = name.rpartition(".")
        link = link_of(self.model, module)
        assert link is not None
        values = self.stored[f"{PREFIX}{their_module(self.model, module)}.{factor}.weight"]
        part.values.copy_((own_rows(values, link) if factor == "lora_B" else values)[index])


def own_rows(fused: Tensor, link: Link) -> Tensor:
    """A copy of the rows of their tensor that are `link`'s part of it."""
    parts = fused.reshape(link.groups, link.parts, -1, *fused.shape[1:])
    return parts[:, link.part].flatten(0, 1).clone()


def _tables(model: ModelConfig) -> dict[str, str]:
    """`their_tables`, without a head that is tied."""
    tables = their_tables(model)
    return {weight: tables[weight] for weight in ([EMBEDDING] if model.tied else [EMBEDDING, HEAD])}


def _offsets_name(weight: str) -> str:
    return f"{weight.removesuffix('.weight')}.lora_tokens"


def _by_their_module(
    model: ModelConfig, modules: Iterable[str]
) -> dict[str, list[tuple[str, Link]]]:
    grouped = defaultdict(list)
    for module in modules:
        link = link_of(model, module)
        assert link is not None, f"transformers has nothing like {module}"
        grouped[link.name.removesuffix(".weight")].append((module, link))
    return grouped
