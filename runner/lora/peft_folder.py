"""What a PEFT adapter's folder says about it, and PEFT's names for our layers. No torch.

The folder has adapter_config.json, and tensors under the names of `transformers`' modules:

    base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight    [rank, inputs]
    base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight    [outputs, rank]

Those are our blocks.0.attention.query.lora_A and lora_B. An adapter is plain if `model.lora.*` can
describe it. One with DoRA, ranks by module or saved copies of modules is merged into its base.
"""

import functools
import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from runner.config.model import ModelConfig
from runner.config.section import Count, Fraction, Index, Positive
from runner.errors import InputError, amended, first_invalid
from runner.models.huggingface.architecture import Link, MismatchError
from runner.models.huggingface.conversion import (
    architectures_for,
    links_of,
    other_parts,
    plain_name,
)
from runner.tokenizers.repository import (
    MODEL_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    Repository,
    open_repository,
    read_json,
)

T = TypeVar("T")

PREFIX = "base_model.model."  # of every tensor in an adapter's file
EMBEDDING, HEAD = "embedding.tokens.weight", "head.output.weight"
THEIR_HEAD = "lm_head"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_FINGERPRINT = "lockstep_base_fingerprint"  # in the metadata of that file

# The values that Lockstep reproduces. The other initializations, such as PiSSA, change the base.
CHOICES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", None),
    "bias": ("none", "all", "lora_only"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# These have no effect on a saved adapter, or only choose its modules, which its tensors' names
# tell too. Any other field must be off, so that an option newer than this code is refused.
IGNORED = frozenset({
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "fan_in_fan_out", "ensure_weight_tying", "eva_config", "qalora_group_size", "megatron_core",
    "auto_mapping", "inference_mode", "peft_version", "runtime_config",
})  # fmt: skip
# The role of each tensor of a module, by how its name ends.
ROLES = {
    r"lora_A\.weight": "lora_A",
    r"lora_B\.weight": "lora_B",
    r"lora_embedding_A": "lora_embedding_A",
    r"lora_embedding_B": "lora_embedding_B",
    r"lora_magnitude_vector(\.weight)?": "magnitude",  # DoRA's
    r"token_adapter\.trainable_tokens_delta": "token_rows",  # the rows themselves, despite the name
    r"(token_adapter\.)?(base_layer\.)?weight": "whole",
    r"(base_layer\.)?bias": "bias",
}
FACTORS = frozenset({"lora_A", "lora_B"})


class AdapterConfig(BaseModel):
    """The fields of adapter_config.json that matter, with PEFT's defaults."""

    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_dropout: Fraction = 0.0
    rank_pattern: dict[re.Pattern[str], Count] | None = None
    alpha_pattern: dict[re.Pattern[str], Positive] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[Index] | dict[str, list[Index]] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @property
    def alpha(self) -> float:
        """`model.lora.alpha`. Rank-stabilized LoRA divides by the square root of the rank."""
        return self.lora_alpha * math.sqrt(self.r) if self.use_rslora else self.lora_alpha

    @property
    def base(self) -> str | None:
        """As `model.pretrained` takes it."""
        name = self.base_model_name_or_path or None
        return f"{name}@{self.revision}" if name and self.revision else name

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module) or self.r

    def scale(self, module: str) -> float:
        """The factor of `module`'s low-rank product."""
        alpha, rank = _first_match(self.alpha_pattern, module) or self.lora_alpha, self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def token_indices(self, module: str) -> list[int]:
        """The ids of the token rows that are saved for `module`, in their order."""
        if not isinstance(indices := self.trainable_token_indices, dict):
            return indices or []
        return next((ids for ending, ids in indices.items() if module.endswith(ending)), [])


@dataclass(frozen=True)
class Saved:
    """The tensors that an adapter has for one module."""

    module: str
    tensors: dict[str, str]  # their names in the file, by role

    def of(self, parameter: str) -> "Saved":
        """Those that concern the module's `weight`, or its `bias`."""
        others = dict(self.tensors)
        bias = {"whole": others.pop("bias")} if "bias" in others else {}
        return Saved(self.module, bias if parameter == "bias" else others)


@dataclass(frozen=True)
class PeftFolder:
    path: str  # a folder or a hub id, as `model.lora.adapter` has it

    def config(self) -> AdapterConfig:
        """As in `transformers`, a model in the adapter's own local folder is its base."""
        fields = read_json(self.file(ADAPTER_CONFIG))
        if unsupported := list(_unsupported(fields)):
            raise self.error(f"Lockstep can't reproduce its {' and '.join(unsupported)}")
        on_disk = self.repository.on_disk
        has_model = on_disk(MODEL_CONFIG) and (on_disk(WEIGHTS) or on_disk(WEIGHTS_INDEX))
        if has_model and not self.repository.hub_id:
            fields |= {"base_model_name_or_path": self.path, "revision": None}
        try:
            return AdapterConfig.model_validate(fields)
        except ValidationError as error:
            name, _, reason = first_invalid(error, depth=1)
            raise self.error(f"its {name} is invalid: {reason}") from error

    def shapes(self) -> dict[str, list[int]]:
        """Those of its tensors, but for the ones that are `left_out`."""
        file, left_out = self._open(), self.left_out()
        names = (name for name in file.keys() if name not in left_out)  # noqa: SIM118
        return {name: file.get_slice(name).get_shape() for name in names}

    def left_out(self) -> set[str]:
        """Its tensors for a multimodal base's other parts, which text never passes through."""
        names, parts = self._open().keys(), other_parts()
        return {name for name in names if plain_name(name.removeprefix(PREFIX)).startswith(parts)}

    def base_fingerprint(self) -> str | None:
        """That of the base, which only Lockstep's exports record."""
        fingerprint: str | None = (self._open().metadata() or {}).get(BASE_FINGERPRINT)
        return fingerprint

    def digest(self) -> str:
        digest = hashlib.sha256(self.file(ADAPTER_CONFIG).read_bytes())
        with self.file(ADAPTER_WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest()[:16]

    def saved(self) -> dict[str, Saved]:
        """What it has for each module, by the module's `plain_name`."""
        found: dict[str, Saved] = {}
        for name in self.shapes():
            for ending, role in ROLES.items():
                if match := re.fullmatch(rf"{re.escape(PREFIX)}(.+?)\.{ending}", name):
                    saved = found.setdefault(plain_module(match[1]), Saved(match[1], {}))
                    saved.tensors[role] = name
                    break
            else:
                raise self.error(f"this model has no place for its {name}")
        return found

    def modules(self, model: ModelConfig) -> dict[str, list[str]]:
        """Each linear layer in the blocks that it adapts, with those of `model` that make it up."""
        adapted = {name: s.module for name, s in self.saved().items() if s.tensors.keys() & FACTORS}
        patterns = {
            prefix.removesuffix(".")
            for architecture in architectures_for(model)
            for prefix in (*architecture.prefixes(model), *architecture.expert_weights)
            if "#" in prefix
        }
        found: dict[str, list[str]] = {}
        for block, pattern in itertools.product(range(model.blocks), sorted(patterns)):
            module = pattern.replace("#", str(block))
            if (name := their_module(model, module)) and (own := adapted.get(plain_module(name))):
                found.setdefault(own, []).append(module)
        return found

    def targets(self, model: ModelConfig) -> list[str]:
        """`model.lora.targets`, with one glob for modules that are adapted in every block."""
        modules = [module for parts in self.modules(model).values() for module in parts]
        globs = [re.sub(r"\.\d+\.", ".*.", module, count=1) for module in modules]
        counts, blocks = Counter(globs), {"decoder": model.decoder_blocks}
        names = (
            glob if counts[glob] == blocks.get(glob.partition(".")[0], model.layers) else module
            for module, glob in zip(modules, globs, strict=True)
        )
        return list(dict.fromkeys(names)) or ["*"]

    def tables(self, model: ModelConfig) -> dict[str, Saved]:
        """What it has for the embedding and the head, by the names of our weights."""
        saved = self.saved()
        theirs = {ours: plain_module(module) for ours, module in their_tables(model).items()}
        tables = {ours: saved[module] for ours, module in theirs.items() if module in saved}
        if tables and model.encoder_decoder:
            raise self.error("Lockstep can't reproduce its changes to T5's embedding or head")
        return tables

    def is_plain(self, model: ModelConfig) -> bool:
        """Whether `model.lora.*` can describe it. If not, it is merged into its base."""
        config, linears, tables = self.config(), self.modules(model), self.tables(model)
        others = (s for s in self.saved().values() if s not in tables.values())
        return bool(
            linears
            and not (config.use_dora or config.rank_pattern or config.alpha_pattern)
            and all(s.module in linears and s.tensors.keys() <= FACTORS for s in others)
            and all(saved.tensors.keys() == {"token_rows"} for saved in tables.values())
            and not self._has_other_rows_in_head(tables)
        )

    def token_ids(self, model: ModelConfig) -> list[int]:
        """`model.lora.tokens`, if it is plain."""
        embedding = self.tables(model).get(EMBEDDING) if self.is_plain(model) else None
        return sorted(self.config().token_indices(embedding.module)) if embedding else []

    def architecture(self, model: ModelConfig) -> dict[str, Any]:
        """The keys that it changes. In PEFT, a module's own copy or adapter ends a tie."""
        tables, changes = self.tables(model), dict[str, Any]()
        copied = self.config().modules_to_save or ()
        for saved in tables.values():
            if "whole" in saved.tensors:
                changes["model.vocab_size"] = self.shapes()[saved.tensors["whole"]][0]
            has_adapter = saved.tensors.keys() - {"whole", "token_rows"}
            if has_adapter or any(map(saved.module.endswith, copied)):
                changes["model.tied"] = False
        if self._has_other_rows_in_head(tables) or tables.keys() == {HEAD}:
            changes["model.tied"] = False
        return changes

    @functools.cached_property
    def repository(self) -> Repository:
        with amended(subject=f"model.lora.adapter={self.path}"):
            return open_repository(self.path, ADAPTER_CONFIG)

    def file(self, name: str) -> Path:
        if (file := self.repository.find(name, expected=True)) is None:
            raise self.error(f"it has no {name}, which PEFT's `save_pretrained` writes")
        return file

    def error(self, problem: str) -> InputError:
        return InputError(f"model.lora.adapter={self.path}: {problem}")

    def _has_other_rows_in_head(self, tables: Mapping[str, Saved]) -> bool:
        config = self.config()
        ids = {
            ours: config.token_indices(saved.module)
            for ours, saved in tables.items()
            if "token_rows" in saved.tensors
        }
        return HEAD in ids and ids[HEAD] != ids.get(EMBEDDING)

    def _open(self) -> Any:
        try:
            return safe_open(self.file(ADAPTER_WEIGHTS), "numpy")
        except (SafetensorError, OSError) as error:
            raise self.error(f"its {ADAPTER_WEIGHTS} can't be read ({error})") from error


def is_peft_folder(path: str) -> bool:
    return (Path(path).expanduser() / ADAPTER_CONFIG).is_file()


def is_peft_repository(source: str) -> bool:
    """`is_peft_folder`, for what may be a hub id too."""
    try:
        repository = open_repository(source, ADAPTER_CONFIG)
        return repository.find_if_reachable(ADAPTER_CONFIG) is not None
    except InputError:
        return False  # opening it as a model reports that


def link_of(model: ModelConfig, module: str) -> Link | None:
    """Where `transformers` has the weight of our linear layer `module`, if it has it."""
    try:
        links = links_of(model, f"{module}.weight")
    except MismatchError:
        return None
    return links[0] if len(links) == 1 and links[0].expert is None else None


def their_module(model: ModelConfig, module: str) -> str | None:
    """Several of our modules may be one of theirs, as with GPT-2's query, key and value."""
    link = link_of(model, module)
    return None if link is None else link.name.removesuffix(".weight")


def their_tables(model: ModelConfig) -> dict[str, str]:
    """PEFT's modules for our embedding and head, by the names of our weights."""
    embedding, head = (their_module(model, n.removesuffix(".weight")) for n in (EMBEDDING, HEAD))
    head = head if head and model.transformers else THEIR_HEAD
    return {} if embedding is None else {EMBEDDING: embedding, HEAD: head}


def plain_module(module: str) -> str:
    return plain_name(f"{module}.").removesuffix(".")


def _first_match(patterns: Mapping[re.Pattern[str], T] | None, module: str) -> T | None:
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module):
            return value
    return None


def _unsupported(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        is_known = name in IGNORED or name in AdapterConfig.model_fields
        if value not in CHOICES[name] if name in CHOICES else value and not is_known:
            yield f"{name}={json.dumps(value)}"
