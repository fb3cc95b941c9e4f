"""Converting a config or a weight's name, by the `Architecture` that its family declares."""

import functools
import json
import re

from pydantic import ValidationError

from runner.config.family import FALLBACK, family_named, family_names
from runner.config.keys import replace
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.config.section import CODE, declarations
from runner.errors import first_invalid
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    Link,
    MismatchError,
    Multimodal,
    explicit_keys,
    unsupported,
)
from runner.models.huggingface.rope import context_length

# Ignored in a file: causal masks, rotary frequencies, and an unused bias of cross-attention.
NOT_WEIGHTS = re.compile(
    r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq"
    r"|EncDecAttention\.relative_attention_bias\.weight)"
)
# Keys that say nothing about what a built-in network computes.
NOT_THE_NETWORK = ("name", "options")


def model_from(fields: Fields) -> ModelConfig:
    """The model that a `config.json` describes, with every size filled in."""
    known = built_in_types()
    if (architecture := known.get(str(fields.get("model_type")))) is None:
        raise unsupported("model_type", fields.get("model_type"), *known)
    if multimodal := _multimodal(fields):
        fields = multimodal.text_fields(fields)
    model = _read(architecture, fields)
    keys = {"max_positions": context_length(model), "moe.balance_weight": model.moe.balance_weight}
    return _model_with(explicit_keys(model) | keys)


def fallback_from(fields: Fields) -> ModelConfig:
    """The model that runs `transformers`' own class for a `config.json`. This imports torch."""
    (architecture,) = family_named(FALLBACK).huggingface
    return _read(architecture, fields)


def fields_of(model: ModelConfig) -> Fields:
    """The `config.json` that describes `model`."""
    for key in ("provider", "block", "attention", "mlp", "norm"):
        if (code := getattr(model, key)) is not None:
            raise MismatchError(f"model.{key}={code} is your own code")
    architecture, mismatches = _closest_architecture(model.model_dump_json())
    if mismatches:
        raise MismatchError(mismatches[0])
    return architecture.write(model)


def architectures_for(model: ModelConfig) -> list[Architecture]:
    """Families with one provider are one network, so a Llama with `qk_norm` may be a Qwen3."""
    own = model.family
    kin = [f for f in map(family_named, family_names()) if f.provider is own.provider]
    return [architecture for family in (own, *kin) for architecture in family.huggingface]


def links_of(model: ModelConfig, name: str) -> list[Link]:
    """Where our tensor `name` is, or nothing if `transformers` has no such weight."""
    return _closest_architecture(model.model_dump_json())[0].links(model, name)


def embedding_names(model: ModelConfig) -> list[str]:
    """All names under which a file may hold the embedding, the usual one first."""
    architecture = _closest_architecture(model.model_dump_json())[0]
    (usual,) = architecture.links(model, "embedding.tokens.weight")
    return [usual.name, *architecture.embedding_copies, *(["lm_head.weight"] if model.tied else [])]


def is_left_out(model: ModelConfig, name: str) -> bool:
    """Whether a file may hold the tensor with this `plain_name`, though `model` has no such."""
    return bool(NOT_WEIGHTS.fullmatch(name)) or is_of_another_part(model, name)


def is_of_another_part(model: ModelConfig, name: str) -> bool:
    """Whether that tensor is of a part that we don't build, such as a vision model."""
    return _closest_architecture(model.model_dump_json())[0].leaves_out(model, name)


def other_parts() -> tuple[str, ...]:
    """How the `plain_name` of a tensor begins that isn't the text's, in any multimodal folder."""
    multimodal = (a.multimodal for a in built_in_types().values() if a.multimodal)
    return tuple(prefix for each in multimodal for prefix in each.other_parts)


def text_module(fields: Fields) -> str:
    """The module that `links_of` calls `model`, in the causal model of this `config.json`."""
    return multimodal.text_module if (multimodal := _multimodal(fields)) else "model"


def plain_name(name: str) -> str:
    """Their tensor's `name` without what varies between files of one model.

    A model that was saved without its head has no prefix, the text part of a multimodal one has
    more, and GPT-NeoX's head has two names.
    """
    name = re.sub(r"^(transformer\.|gpt_neox\.)?(model\.|language_model\.)*", "", name)
    return name.replace("embed_out.", "lm_head.")


def built_in_types() -> dict[str, Architecture]:
    """The families' architectures, by each `model_type` that they read."""
    known = [a for name in family_names() for a in family_named(name).huggingface]
    whole = {a.model_type: a for a in known}
    return whole | {a.multimodal.model_type: a for a in known if a.multimodal}


def _multimodal(fields: Fields) -> Multimodal | None:
    architecture = built_in_types().get(model_type := str(fields.get("model_type")))
    return (
        architecture.multimodal if architecture and architecture.model_type != model_type else None
    )


@functools.lru_cache(maxsize=16)
def _closest_architecture(model_json: str) -> tuple[Architecture, list[str]]:
    """The architecture that lacks the fewest of a model's features, and what it lacks.

    The model's own family wins a tie.
    """
    model = ModelConfig.model_validate_json(model_json)
    if not (candidates := architectures_for(model)):
        raise MismatchError(f"model.name={model.name} is not built in")
    if not model.family.built_of_our_parts:  # it is their class, which lacks nothing
        return candidates[0], []
    alike = [a for a in candidates if bool(a.expert_weights) == bool(model.moe.experts)]
    compared = ((a, _mismatches(a, model)) for a in alike or candidates)
    return min(compared, key=lambda pair: len(pair[1]))


def _mismatches(architecture: Architecture, model: ModelConfig) -> list[str]:
    """What is lost when `model` is written as a config.json and read back."""
    ours, given = _effective_keys(model, architecture), explicit_keys(model)
    try:
        theirs = _effective_keys(_read(architecture, architecture.write(model)), architecture)
    except MismatchError as error:
        return [str(error)]
    lost = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    return [str(architecture.lacks(key, given[key])) for key in lost]


def _effective_keys(model: ModelConfig, architecture: Architecture) -> Keys:
    """The keys that affect what `model` computes, with equivalent values made equal."""
    layers = [model.for_layer(index) for index in range(model.layers)]
    keys = explicit_keys(model) | {
        "attention_scale": round(model.score_scale, 12),
        "window_pattern": [layer.window is None for layer in layers],
        "delta_net.pattern": [model.delta_net.is_in_layer(layer.index) for layer in layers],
        "rope.local_theta": {(c.rope.theta, c.rope.factor) for c in layers if c.window},
        "rope.pattern": [layer.rope.pattern for layer in layers],
        "moe.ffn_hidden": model.expert_width,
        "moe.dense_layers": set(model.moe.dense_indices),
        **architecture.equivalents(model),
    }
    if all(layer.moe.experts for layer in layers):
        del keys["ffn_hidden"]
    config = Config().model_copy(update={"model": model})
    return {
        key.name: keys[key.name]
        for key in declarations(ModelConfig)
        if key.name in keys and CODE not in key.traits and key.name not in NOT_THE_NETWORK
        if all(needs.is_met(config) for needs in key.needs)
    }


def _read(architecture: Architecture, fields: Fields) -> ModelConfig:
    try:
        return _model_with(architecture.read(fields))
    except ValidationError as error:
        key, value, reason = first_invalid(error)
        field = architecture.field_of(key.partition(".")[2])
        raise MismatchError(f"{field} is {json.dumps(value)}: {reason}") from error


def _model_with(keys: Keys) -> ModelConfig:
    return replace(Config(), {f"model.{key}": value for key, value in keys.items()}).model
