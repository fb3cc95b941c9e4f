"""`Architecture`: how a family maps to a class of `transformers`, in config fields and weights.

    read(fields) -> keys     a config.json, as our `model.*` keys
    write(model) -> fields   the reverse
    links(model, name)       where one of our tensors is in their checkpoint

Most of it is tables. For Llama, `renamed` has `"hidden_size": ("hidden", 4096)`, and `weights` has
`"blocks.#.mlp.up.": "model.layers.#.mlp.up_proj."`.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.model import ModelConfig

Keys = dict[str, Any]  # our `model.*` keys, dotted and without that prefix
Fields = dict[str, Any]  # the fields of a config.json

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu", "silu": "silu"}
OTHER_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
SLIDING, FULL = "sliding_attention", "full_attention"  # in `layer_types`
TEXT_CONFIG = "text_config"  # the text model's fields, in a multimodal config.json

MOST = 100_000  # far more layers than any model has
# Fields that any config.json may have, and the only values that we reproduce.
COMMON_CONSTANTS = {
    "auto_map": None,
    "quantization_config": None,
    "per_layer_config": None,
    "is_causal": True,
}


class MismatchError(Exception):
    """The model has no equivalent in the other library. The message names the cause."""


@dataclass(frozen=True)
class Link:
    """Where one of our tensors, or one expert's slice of it, is in a `transformers` checkpoint."""

    name: str  # of their tensor
    expert: int | None = None
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    # Their tensor concatenates `parts` of ours along our first dimension, as a fused QKV does.
    part: int = 0
    parts: int = 1
    groups: int = 1  # if it does so for each of these in turn, as for each head
    sizes: tuple[int, ...] = ()  # the rows of each part in a group, if they may differ

    def heights(self, rows: int) -> Sequence[int]:
        """The rows of each part in a group, given that our tensor has `rows`."""
        return self.sizes or [rows // self.groups] * self.parts

    def their_rows(self, rows: int) -> int:
        return self.groups * sum(self.heights(rows))


@dataclass(frozen=True)
class Multimodal:
    """The folders that hold an architecture's model as their text part, beside a vision model."""

    model_type: str
    other_parts: tuple[str, ...]  # how the `plain_name` of each tensor that isn't the text's begins
    # The text model's module, in what `AutoModelForCausalLM` makes of such a folder.
    text_module: str = "model"
    ignored: tuple[str, ...] = ()  # fields of `text_config` that have no effect there

    def text_fields(self, fields: Fields) -> Fields:
        """A config.json for the text model. The head is outside it, so the top level ties that."""
        text = {k: v for k, v in section(fields, TEXT_CONFIG).items() if k not in self.ignored}
        shared = (*COMMON_CONSTANTS, "tie_word_embeddings")
        return text | {name: fields[name] for name in shared if fields.get(name) is not None}


@dataclass(frozen=True)
class Architecture:
    """One class of `transformers`. Subclasses add the fields that aren't just renamed keys.

    It can hold a model if `read` gives back the keys that `write` was given.
    """

    model_type: str
    class_name: str
    renamed: Mapping[str, tuple[str, Any]]  # for each field, our key and the field's default
    their_constants: Fields  # we have no key for these fields, so they must have these values
    our_constants: Keys  # the keys that have no field, where they differ from the schema's defaults
    # Prefixes of our weight names, and theirs. `#` is a layer's number, and `*` an expert's.
    weights: Mapping[str, str]
    expert_weights: Mapping[str, str] = dataclasses.field(default_factory=dict)  # in routed layers
    embedding_copies: tuple[str, ...] = ()  # further names under which a file may hold it
    multimodal: Multimodal | None = None

    def read(self, fields: Fields) -> Keys:
        """The keys of the model that a config.json describes."""
        for field, needed in (COMMON_CONSTANTS | self.their_constants).items():
            if fields.get(field, needed) != needed:
                raise unsupported(field, fields[field], needed)
        renamed = {
            key: fields.get(field, default) for field, (key, default) in self.renamed.items()
        }
        return self.our_constants | renamed

    def write(self, model: ModelConfig) -> Fields:
        """The config.json that describes as much of `model` as this class has fields for."""
        keys = explicit_keys(model)
        renamed = {field: keys[key] for field, (key, _) in self.renamed.items()}
        return {"model_type": self.model_type, "architectures": [self.class_name], **renamed}

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        """`weights`, unless a subclass has names that depend on the model."""
        return self.weights

    def layer_prefixes(self, model: ModelConfig, index: int) -> Mapping[str, str]:
        """`prefixes`, as they apply to block number `index`."""
        is_routed = model.moe.experts and index not in model.moe.dense_indices
        return {**self.prefixes(model), **(self.expert_weights if is_routed else {})}

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        """Where our tensor `name` is, or nothing if `transformers` has no such weight."""
        layer = re.match(r"blocks\.(\d+)", name)
        prefixes = self.layer_prefixes(model, int(layer[1])) if layer else self.prefixes(model)
        for ours, theirs in prefixes.items():
            if match := re.match(re.escape(ours).replace(r"\#", r"(\d+)"), name):
                theirs = theirs.replace("#", "".join(match.groups())) + name[match.end() :]
                if "*" in theirs:
                    return [Link(theirs.replace("*", str(e)), e) for e in range(model.moe.experts)]
                return [Link(theirs)]
        return []

    def leaves_out(self, model: ModelConfig, name: str) -> bool:
        """Whether their tensor, by its `plain_name`, belongs to a part that we don't build."""
        return self.multimodal is not None and name.startswith(self.multimodal.other_parts)

    def equivalents(self, model: ModelConfig) -> Keys:
        """Keys whose values `write` doesn't all tell apart, each in a form that those share."""
        return {}

    def field_of(self, key: str) -> str:
        return next((field for field, (ours, _) in self.renamed.items() if ours == key), key)

    def lacks(self, key: str, value: object) -> MismatchError:
        return MismatchError(f"{self.class_name} has nothing like model.{key}={json.dumps(value)}")


def explicit_keys(model: ModelConfig) -> Keys:
    """The keys of `model`, with the sizes that it leaves to their defaults filled in."""
    keys = {key.removeprefix("model."): value for key, value in model.architecture().items()}
    if model.family.delta_net:
        sizes = model.delta_net.sizes(model.heads, model.head_width)
        keys |= {f"delta_net.{key}": size for key, size in sizes._asdict().items()}
    return keys | {
        "kv_heads": model.key_heads,
        "head_size": model.head_width,
        "ffn_hidden": model.mlp_width,
        "decoder_layers": model.decoder_blocks if model.encoder_decoder else None,
    }


def count_in(fields: Fields, field: str, default: int, least: int = 1) -> int:
    """A field that has to be computed with before the schema can check it."""
    value = fields.get(field, default)
    if not isinstance(value, int) or not least <= value <= MOST:
        raise MismatchError(
            f"{field} is {json.dumps(value)}, not an integer from {least} to {MOST}"
        )
    return value


def our_activation(field: str, name: object) -> str:
    if (ours := (ACTIVATIONS | OTHER_SPELLINGS).get(str(name))) is None:
        raise unsupported(field, name, *ACTIVATIONS)
    return ours


def their_activation(model: ModelConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation)


def read_windows(
    fields: Fields, layers: int, window: object, slides: Callable[[int], bool]
) -> Keys:
    """`window` and `window_pattern`. Without `layer_types`, `slides` says which layers slide."""
    pattern = read_pattern(fields, layers, {SLIDING: "S", FULL: "F"}, slides)
    if "S" not in pattern:
        return {"window": None}
    if window is None:
        raise MismatchError(f"layer_types has {SLIDING}, but sliding_window is null or turned off")
    return {"window": window, "window_pattern": pattern}


def read_pattern(
    fields: Fields, layers: int, letters: Mapping[str, str], is_first: Callable[[int], bool]
) -> str:
    """The shortest pattern that repeats to `layer_types`, whose two types have these `letters`.

    Without that field, `is_first` says which layers have the first type.
    """
    first, second = letters
    types = fields.get("layer_types") or [first if is_first(i) else second for i in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise MismatchError(f"layer_types is {json.dumps(types)}, not a list of {layers} layers")
    if others := [kind for kind in types if kind not in (first, second)]:
        raise unsupported("layer_types", others[0], first, second)
    return shortest_pattern("".join(letters[kind] for kind in types))


def shortest_pattern(letters: str) -> str:
    """What gives each layer its letter, when it is repeated over the depth."""
    return next(letters[:n] for n in range(1, len(letters) + 1) if letters.startswith(letters[n:]))


def layer_types(model: ModelConfig) -> list[str]:
    return [FULL if model.for_layer(i).window is None else SLIDING for i in range(model.layers)]


def unsupported(field: str, value: object, *supported: object) -> MismatchError:
    choices = " or ".join(map(json.dumps, supported))
    return MismatchError(f"{field} is {json.dumps(value)}, and Lockstep reproduces only {choices}")


def section(fields: Fields, name: str) -> Fields:
    """The nested fields under `name`, if there are any."""
    if not isinstance(nested := fields.get(name) or {}, dict):
        raise unsupported(name, nested, None)
    return nested
