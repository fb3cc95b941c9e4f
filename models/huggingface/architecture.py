"""The base of each family's mapping to a `transformers` class: its config fields and weights."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.config.model import ModelConfig

Keys = dict[str, Any]  # ours, dotted and without `model.`
Fields = dict[str, Any]  # theirs

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu", "silu": "silu"}
OTHER_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


class MismatchError(Exception):
    """The other side has no model that computes the same. The message names the field or key."""


@dataclass(frozen=True)
class Link:
    """Their tensor that holds one of ours, or one expert's part of it."""

    name: str
    expert: int | None = None
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    part: int = 0  # theirs is `parts` of ours, one after the other along our first dimension
    parts: int = 1


@dataclass(frozen=True)
class Architecture:
    """One class of `transformers`. Subclasses add the fields that aren't just renamed keys."""

    model_type: str
    class_name: str
    renamed: Mapping[str, tuple[str, Any]]  # field: our key, and the field's default
    their_constants: Fields  # we have no key for these, so they must have their defaults
    our_constants: Keys  # and the other way round
    # The start of each of our weights' names, and theirs. `#` is a layer's number, `*` an expert's.
    weights: Mapping[str, str]

    def read(self, fields: Fields) -> Keys:
        constants = {"auto_map": None, "quantization_config": None, **self.their_constants}
        for field, needed in constants.items():
            if fields.get(field, needed) != needed:
                raise unsupported(field, fields[field], needed)
        renamed = {
            key: fields.get(field, default) for field, (key, default) in self.renamed.items()
        }
        return self.our_constants | renamed

    def write(self, model: ModelConfig) -> Fields:
        keys = explicit_keys(model)
        for key, needed in self.our_constants.items():
            if keys[key] != needed:
                raise self.lacks(key, keys[key])
        renamed = {field: keys[key] for field, (key, _) in self.renamed.items()}
        return {"model_type": self.model_type, "architectures": [self.class_name], **renamed}

    def fits(self, model: ModelConfig) -> bool:
        """Whether, among its family's architectures, this is the one for `model`."""
        return ("moe.experts" in dict(self.renamed.values())) == bool(model.moe.experts)

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        return self.weights

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        """Where our tensor `name` is, or nothing if `transformers` has no such weight."""
        for ours, theirs in self.prefixes(model).items():
            if match := re.match(re.escape(ours).replace(r"\#", r"(\d+)"), name):
                theirs = theirs.replace("#", "".join(match.groups())) + name[match.end() :]
                if "*" in theirs:
                    return [Link(theirs.replace("*", str(e)), e) for e in range(model.moe.experts)]
                return [Link(theirs)]
        return []

    def field_of(self, key: str) -> str:
        return next((field for field, (ours, _) in self.renamed.items() if ours == key), key)

    def lacks(self, key: str, value: object) -> MismatchError:
        return MismatchError(f"{self.class_name} has nothing like model.{key}={json.dumps(value)}")

    def need_plain_heads(self, model: ModelConfig, *, any_size: bool) -> None:
        if model.key_heads != model.heads:
            raise self.lacks("kv_heads", model.kv_heads)
        if not any_size and model.heads * model.head_width != model.hidden:
            raise self.lacks("head_size", model.head_size)


def explicit_keys(model: ModelConfig) -> Keys:
    keys = {key.removeprefix("model."): value for key, value in model.architecture().items()}
    return keys | {
        "kv_heads": model.key_heads,
        "head_size": model.head_width,
        "ffn_hidden": model.mlp_width,
        "decoder_layers": model.decoder_blocks if model.encoder_decoder else None,
    }


def our_activation(field: str, name: object) -> str:
    if (ours := (ACTIVATIONS | OTHER_SPELLINGS).get(str(name))) is None:
        raise unsupported(field, name, *ACTIVATIONS)
    return ours


def their_activation(model: ModelConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation)


def unsupported(field: str, value: object, *supported: object) -> MismatchError:
    choices = " or ".join(map(json.dumps, supported))
    return MismatchError(f"{field} is {json.dumps(value)}, and Lockstep reproduces only {choices}")
