"""Converting a config or a weight's name, by the `Architecture` that its family declares."""

import json
import re

from pydantic import ValidationError

from runner.config.family import family_named, family_names
from runner.config.keys import replace
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    Link,
    MismatchError,
    explicit_keys,
    unsupported,
)

# Ignored in a file: causal masks, rotary frequencies, and a bias that T5 never uses.
NOT_WEIGHTS = re.compile(
    r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq|EncDecAttention\.relative_attention_bias\.weight)"
)


def model_from(fields: Fields) -> ModelConfig:
    """The model that a `config.json` describes, with every size filled in."""
    known = {a.model_type: a for name in family_names() for a in family_named(name).huggingface}
    if (architecture := known.get(str(fields.get("model_type")))) is None:
        raise unsupported("model_type", fields.get("model_type"), *known)
    try:
        return _model_with(explicit_keys(_model_with(architecture.read(fields))))
    except ValidationError as error:
        detail = error.errors()[0]
        field = architecture.field_of(".".join(map(str, detail["loc"][1:])))
        raise MismatchError(f"{field} is {json.dumps(detail['input'])}: {detail['msg']}") from error


def fields_of(model: ModelConfig) -> Fields:
    """The `config.json` that describes `model`."""
    for key in ("provider", "attention", "mlp", "norm"):
        if (code := getattr(model, key)) is not None:
            raise MismatchError(f"model.{key}={code} is your own code")
    return _architecture_of(model).write(model)


def links_of(model: ModelConfig, name: str) -> list[Link]:
    """Where our tensor `name` is, or nothing if `transformers` has no such weight."""
    return _architecture_of(model).links(model, name)


def embedding_names(model: ModelConfig) -> list[str]:
    """All names under which a file may hold the embedding, the usual one first."""
    (usual,) = links_of(model, "embedding.tokens.weight")
    stacks = ("encoder", "decoder") if model.encoder_decoder else ()
    others = [f"{stack}.embed_tokens.weight" for stack in stacks]
    return [usual.name, *others, *(["lm_head.weight"] if model.tied else [])]


def _architecture_of(model: ModelConfig) -> Architecture:
    candidates: list[Architecture] = list(model.family.huggingface)
    if not candidates:
        raise MismatchError(f"model.name={model.name} is not built in")
    return next((found for found in candidates if found.fits(model)), candidates[0])


def _model_with(keys: Keys) -> ModelConfig:
    return replace(Config(), {f"model.{key}": value for key, value in keys.items()}).model
