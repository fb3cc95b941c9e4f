"""PEFT's tensors: writing adapters as those, reading plain ones, and merging the others.

Where `transformers` fuses Q, K and V, PEFT has one A, which our three layers share, and one B,
whose rows are ordered as the fused weight's:

    c_attn.lora_A  [rank, hidden]        query.lora_A, which key and value share
    c_attn.lora_B  [3 * hidden, rank]    query.lora_B, key.lora_B and value.lora_B

Of a trained token, PEFT saves the row itself, and we what is added to the base's.
"""

import functools
import itertools
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from runner.checkpoint.tensors import TensorSlice
from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.files import write_atomically
from runner.lora.layers import LORA, is_adapter
from runner.lora.peft_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_FINGERPRINT,
    EMBEDDING,
    FACTORS,
    HEAD,
    PREFIX,
    THEIR_HEAD,
    PeftFolder,
    Saved,
    link_of,
    plain_module,
    their_tables,
)
from runner.models.describe import whole_tensors
from runner.models.huggingface.architecture import Link
from runner.models.huggingface.conversion import links_of, plain_name, text_module
from runner.tokenizers.repository import MODEL_CONFIG, open_repository, read_json, without_revision
from runner.weights.exporting import fuse, rounded, write_file
from runner.weights.readers import read_whole
from runner.weights.source import Weights, WeightSource
from runner.weights.sources.pretrained import Pretrained

log = logging.getLogger(__name__)

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


def write_adapter(
    adapters: WeightSource,
    base: WeightSource,
    config: Config,
    folder: Path,
    name: str | None,
    fingerprint: str,
) -> None:
    """PEFT's two files, which record the `name` and the `fingerprint` of the base."""
    model, dtype = config.model, config.export.dtype
    declared = whole_tensors(config, [LORA]).items()
    for attempt in adapters.attempts(config, Group()):
        with attempt as weights:
            trained = {n: read_whole(weights, n, t.shape) for n, t in declared if is_adapter(n)}
    rows = token_rows_for_peft(model, trained, token_rows_of(base, config, Group()))
    root = _text_module_of(base, model)
    named = (*as_peft_has_them(model, trained), *rows)
    tensors = {_moved(n, root): rounded(n, t, dtype) for n, t in named}
    write_file(tensors, folder / ADAPTER_WEIGHTS, {BASE_FINGERPRINT: fingerprint})
    fields = _adapter_config(config, trained, name, root)
    write_atomically(folder / ADAPTER_CONFIG, json.dumps(fields, indent=2) + "\n")


class PeftWeights(Weights):
    """A plain adapter's tensors by our names."""

    def __init__(
        self, folder: PeftFolder, model: ModelConfig, base_rows: Mapping[str, Tensor]
    ) -> None:
        """`base_rows` are `token_rows_of` the base."""
        self.model, self.stored = model, load_file(folder.file(ADAPTER_WEIGHTS))
        self.folder, self.saved = folder, folder.saved()
        self.offsets = {name: torch.zeros_like(rows) for name, rows in base_rows.items()}
        for weight, saved in folder.tables(model).items():
            if (name := _offsets_name(weight)) in base_rows:
                ids = folder.config().token_indices(saved.module)
                places = [*map(model.lora.token_ids.index, ids)]
                rows = self.stored[saved.tensors["token_rows"]]
                self.offsets[name][places] = rows.float() - base_rows[name][places]

    def read(self, name: str, part: TensorSlice) -> None:
        if name in self.offsets:
            part.fill_from(self.offsets[name])
            return
        module, _, factor = name.rpartition(".")
        link = link_of(self.model, module)
        assert link is not None
        values = self.stored[
            self.saved[plain_module(link.name.removesuffix(".weight"))].tensors[factor]
        ]
        part.fill_from(_own_rows(values, link) if factor == "lora_B" else values)

    def finish(self) -> None:
        others = len(self.folder.left_out())
        without = f", without its {others} tensors outside the text model" if others else ""
        log.info("loaded the adapter %s%s", self.folder.path, without)


class PeftChanges:
    """An adapter that is more than plain LoRA, merged into the model of `base` as that is read.

    The result is the model of `config`, which may have an untied head or another vocabulary. A
    changed tensor is made whole, in PEFT's order: the saved copy or else the base's, then any
    trained token rows, then the low-rank product, then DoRA's magnitudes.
    """

    def __init__(self, folder: PeftFolder, config: Config, base: Config) -> None:
        self.folder, self.model, self.peft_config = folder, config.model, folder.config()
        self.shapes, self.base_shapes = (
            {name: tuple(tensor.shape) for name, tensor in whole_tensors(each).items()}
            for each in (config, base)
        )
        self.by_tensor: dict[str, tuple[Link, Saved]] = {}
        saved = folder.saved()
        for name in self.shapes:
            links = links_of(self.model, name)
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

    def affects(self, name: str) -> bool:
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
            weight = _own_rows(copy.T if link.transposed else copy, link)
        if "token_rows" in tensors:
            weight[self.peft_config.token_indices(saved.module)] = tensors["token_rows"]
        scale, magnitude = self.peft_config.scale(saved.module), tensors.get("magnitude")
        if "lora_A" in tensors:
            weight.addmm_(_own_rows(tensors["lora_B"], link), tensors["lora_A"], alpha=scale)
            if magnitude is not None:
                weight *= (_own_rows(magnitude, link) / weight.norm(dim=1))[:, None]
        elif "lora_embedding_A" in tensors:
            weight.addmm_(tensors["lora_embedding_A"].T, tensors["lora_embedding_B"].T, alpha=scale)
            if magnitude is not None:
                weight *= magnitude / weight.norm(dim=0)
        return weight

    def _expected(self, name: str, link: Link, saved: Saved) -> dict[str, list[int]]:
        """The shape of each tensor that belongs with those that `saved` has."""
        rows, *rest = self.shapes[name]
        rows, rank, expected = link.their_rows(rows), self.peft_config.rank(saved.module), {}
        if "whole" in saved.tensors:
            expected["whole"] = [*rest, rows] if link.transposed else [rows, *rest]
        if "token_rows" in saved.tensors:
            if max(ids := self.peft_config.token_indices(saved.module), default=0) >= rows:
                raise self.folder.error(f"it trains token {max(ids)}, which this base lacks")
            expected["token_rows"] = [len(ids), *rest]
        if saved.tensors.keys() & FACTORS:
            expected |= {"lora_A": [rank, *rest], "lora_B": [rows, rank]}
            expected |= {"magnitude": [rows]} if self.peft_config.use_dora else {}
        elif saved.tensors.keys() & {"lora_embedding_A", "lora_embedding_B"}:
            expected |= {"lora_embedding_A": [rank, rows], "lora_embedding_B": [*rest, rank]}
            expected |= {"magnitude": rest} if self.peft_config.use_dora else {}
        return expected

    def _in_base(self, name: str) -> str:
        return EMBEDDING if name == HEAD and name not in self.base_shapes else name

    def _from_base(self, name: str, base: Weights) -> Tensor:
        return read_whole(base, self._in_base(name), self.shapes[name])

    @functools.cached_property
    def _file(self) -> Any:
        return safe_open(self.folder.file(ADAPTER_WEIGHTS), "pt")


def as_peft_has_them(
    model: ModelConfig, factors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """A part of a fused layer that has no adapter gets a B of zeros."""
    for theirs, parts in _by_their_module(model, factors).items():
        first, link = parts[0]
        like = factors[f"{first}.lora_B"]
        matrices = [like.new_zeros(link.groups * n, like.size(1)) for n in link.heights(len(like))]
        for module, other in parts:
            matrices[other.part] = factors[f"{module}.lora_B"]
        yield f"{PREFIX}{theirs}.lora_A.weight", factors[f"{first}.lora_A"]
        yield f"{PREFIX}{theirs}.lora_B.weight", fuse(matrices, link)


def token_rows_of(base: WeightSource, config: Config, ranks: Group) -> dict[str, Tensor]:
    """The base's rows of `model.lora.tokens`, by the name of the tensor that is added to them."""
    model, ids = config.model, config.model.lora.token_ids
    if not ids:
        return {}
    for attempt in base.attempts(config, ranks):
        with attempt as weights:
            found = {_offsets_name(name): _rows(weights, name, model) for name in _tables(model)}
    return found


def token_rows_for_peft(
    model: ModelConfig, trained: Mapping[str, Tensor], base_rows: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for weight, theirs in _tables(model).items() if base_rows else ():
        name = _offsets_name(weight)
        yield f"{PREFIX}{theirs}.{TOKEN_ROWS}", base_rows[name] + trained[name]


def _text_module_of(base: WeightSource, model: ModelConfig) -> str:
    """In a multimodal base, PEFT must find the text model's layers by other names."""
    if model.transformers or not isinstance(base, Pretrained):
        return text_module({})
    return text_module(read_json(open_repository(base.path).find(MODEL_CONFIG)))


def _moved(name: str, root: str) -> str:
    """A module's or a tensor's `name`, in a model whose text part is at `root`."""
    return re.sub(rf"^((?:{re.escape(PREFIX)})?)model\.", rf"\1{root}.", name)


def _adapter_config(
    config: Config, trained: Iterable[str], base: str | None, root: str
) -> dict[str, Any]:
    """The fields of adapter_config.json, for the `trained` tensors."""
    model, chosen = config.model, _by_their_module(config.model, trained)
    linears = whole_tensors(keys.replace(config, {"model.lora.targets": ["*"]}), [LORA])
    endings = {name.rpartition(".")[2] for name in chosen}
    # PEFT takes a name's ending for all modules that have it, experts and vision models too.
    meant = {n for n in _by_their_module(model, linears) if n.rpartition(".")[2] in endings}
    may_have_others = model.moe.experts or model.transformers or root != text_module({})
    are_enough = meant == chosen.keys() and not may_have_others
    targets = endings if are_enough else [_moved(name, root) for name in chosen]
    name = base and without_revision(base)
    alpha, ids = model.lora.alpha, model.lora.token_ids
    indices = (
        ids if model.tied else {_moved(name, root): ids for name in their_tables(model).values()}
    )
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


def _own_rows(fused: Tensor, link: Link) -> Tensor:
    """A copy of the rows of their tensor that are `link`'s part of it."""
    groups = fused.reshape(link.groups, -1, *fused.shape[1:])
    parts = torch.split(groups, list(link.heights(len(fused) // link.parts)), 1)
    return parts[link.part].flatten(0, 1).clone()


def _rows(weights: Weights, name: str, model: ModelConfig) -> Tensor:
    ids, shape = model.lora.token_ids, (model.vocabulary, model.hidden)
    rows = torch.empty(len(ids), model.hidden)
    for shift, run in itertools.groupby(range(len(ids)), lambda place: ids[place] - place):
        places = list(run)  # of consecutive ids, which take one read
        start, stop = places[0], places[-1] + 1
        box = range(start + shift, stop + shift), range(model.hidden)
        weights.read(name, TensorSlice(rows[start:stop], box, shape))
    return rows


def _tables(model: ModelConfig) -> dict[str, str]:
    """`their_tables`, without a head that is tied."""
    tables = their_tables(model)
    return {EMBEDDING: tables[EMBEDDING]} if model.tied else tables


def _offsets_name(weight: str) -> str:
    return f"{weight.removesuffix('.weight')}.lora_tokens"


def _by_their_module(
    model: ModelConfig, tensors: Iterable[str]
) -> dict[str, list[tuple[str, Link]]]:
    """Our modules that have an adapter among `tensors`, by the module of PEFT's that they form."""
    grouped = defaultdict(list)
    for module in (name.removesuffix(".lora_B") for name in tensors if name.endswith(".lora_B")):
        link = link_of(model, module)
        assert link is not None, f"transformers has nothing like {module}"
        grouped[link.name.removesuffix(".weight")].append((module, link))
    return grouped
