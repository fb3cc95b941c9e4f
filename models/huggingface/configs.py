"""From a `config.json` to `model.*` keys and back, for models that both compute alike."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from runner.config.keys import replace
from runner.config.model import ModelConfig
from runner.config.schema import Config

Keys = dict[str, Any]  # ours, dotted and without `model.`
Fields = dict[str, Any]  # theirs

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu", "silu": "silu"}
OTHER_SPELLINGS = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
LLAMA_3_SCALING = {
    "factor": "rope.factor",
    "low_freq_factor": "rope.low_freq_factor",
    "high_freq_factor": "rope.high_freq_factor",
    "original_max_position_embeddings": "rope.original_positions",
}


class MismatchError(Exception):
    """The other side has no model that computes the same. The message names the field or key."""


@dataclass(frozen=True)
class Architecture:
    """One class of `transformers`. Subclasses add the fields that aren't just renamed keys."""

    model_type: str
    class_name: str
    renamed: Mapping[str, tuple[str, Any]]  # field: our key, and the field's default
    their_constants: Fields  # we have no key for these, so they must have their defaults
    our_constants: Keys  # and the other way round

    def read(self, fields: Fields) -> Keys:
        constants = {"auto_map": None, "quantization_config": None, **self.their_constants}
        for field, needed in constants.items():
            if fields.get(field, needed) != needed:
                raise _unsupported(field, fields[field], needed)
        renamed = {
            key: fields.get(field, default) for field, (key, default) in self.renamed.items()
        }
        return self.our_constants | renamed

    def write(self, model: ModelConfig) -> Fields:
        keys = _explicit(model)
        for key, needed in self.our_constants.items():
            if keys[key] != needed:
                raise self._lacks(key, keys[key])
        renamed = {field: keys[key] for field, (key, _) in self.renamed.items()}
        return {"model_type": self.model_type, "architectures": [self.class_name], **renamed}

    def field_of(self, key: str) -> str:
        return next((field for field, (ours, _) in self.renamed.items() if ours == key), key)

    def _lacks(self, key: str, value: object) -> MismatchError:
        return MismatchError(f"{self.class_name} has nothing like model.{key}={json.dumps(value)}")

    def _need_plain_heads(self, model: ModelConfig, *, any_size: bool) -> None:
        if model.key_heads != model.heads:
            raise self._lacks("kv_heads", model.kv_heads)
        if not any_size and model.heads * model.head_width != model.hidden:
            raise self._lacks("head_size", model.head_size)


class Gpt2(Architecture):
    def read(self, fields: Fields) -> Keys:
        activation = _activation(
            "activation_function", fields.get("activation_function", "gelu_new")
        )
        return super().read(fields) | {"activation": activation}

    def write(self, model: ModelConfig) -> Fields:
        self._need_plain_heads(model, any_size=False)
        return super().write(model) | {
            "activation_function": _their_activation(model),
            "embd_pdrop": model.dropout,
            "resid_pdrop": model.dropout,
            "attn_pdrop": model.attention_dropout,
        }


class Llama(Architecture):
    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        if fields.get("mlp_bias", False) != keys["bias"]:
            raise _unsupported("mlp_bias", fields.get("mlp_bias", False), keys["bias"])
        if keys.get("moe.top_k") == 1:
            raise MismatchError(
                "num_experts_per_tok is 1, and Lockstep weighs a lone expert otherwise"
            )
        activation = _activation("hidden_act", fields.get("hidden_act", "silu"))
        return keys | {"activation": activation} | self._read_rope(fields, keys["rope.theta"])

    def write(self, model: ModelConfig) -> Fields:
        if model.moe.experts and model.moe.top_k == 1:
            raise self._lacks("moe.top_k", 1)
        if model.hidden % model.heads:
            raise self._lacks("hidden", model.hidden)
        keys = _explicit(model)
        scaling = {field: keys[key] for field, key in LLAMA_3_SCALING.items()}
        return super().write(model) | {
            "hidden_act": _their_activation(model),
            "mlp_bias": model.bias,
            "attention_dropout": model.attention_dropout,
            "rope_scaling": None if model.rope.factor == 1 else {"rope_type": "llama3", **scaling},
        }

    @staticmethod
    def _read_rope(fields: Fields, theta: object) -> Keys:
        """Version 5 of `transformers` gathers these in `rope_parameters`."""
        field = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        if not isinstance(rope := fields.get(field) or {}, dict):
            raise _unsupported(field, rope, None)
        if rope.get("partial_rotary_factor", 1) != 1:
            raise _unsupported(f"{field}.partial_rotary_factor", rope["partial_rotary_factor"], 1)
        keys = {"rope.theta": rope.get("rope_theta", theta)}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "llama3":
            return keys | {key: rope.get(name) for name, key in LLAMA_3_SCALING.items()}
        if kind != "default":
            raise _unsupported(f"{field}.rope_type", kind, "default", "llama3")
        return keys


class TextToText(Architecture):
    """The first T5 ties its head and scales what enters it. Version 1.1 and Flan-T5 do neither."""

    def read(self, fields: Fields) -> Keys:
        mlp = str(fields.get("feed_forward_proj", "relu"))
        name = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        return super().read(fields) | {
            "activation": _activation("feed_forward_proj", fields.get("dense_act_fn", name)),
            "gated": fields.get("is_gated_act", mlp.startswith("gated-")),
            "tied": fields.get("scale_decoder_outputs", fields.get("tie_word_embeddings", True)),
        }

    def write(self, model: ModelConfig) -> Fields:
        self._need_plain_heads(model, any_size=True)
        activation = _their_activation(model)
        mlp = f"gated-{activation.replace('gelu_new', 'gelu')}" if model.gated else activation
        return super().write(model) | {
            "feed_forward_proj": mlp,
            "dense_act_fn": activation,
            "tie_word_embeddings": model.tied,
            "dropout_rate": model.dropout,
            "is_encoder_decoder": True,
            "decoder_start_token_id": 0,
            "pad_token_id": 0,
        }


LLAMA_FIELDS: Mapping[str, tuple[str, Any]] = {
    "num_hidden_layers": ("layers", 32),
    "hidden_size": ("hidden", 4096),
    "num_attention_heads": ("heads", 32),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_size", None),
    "intermediate_size": ("ffn_hidden", 11008),
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("max_positions", 2048),
    "tie_word_embeddings": ("tied", False),
    "rms_norm_eps": ("norm_eps", 1e-6),
    "rope_theta": ("rope.theta", 1e4),
}
WHOLE_ROTATION = {"rope_interleaved": False, "partial_rotary_factor": 1}

GPT2 = Gpt2(
    "gpt2",
    "GPT2LMHeadModel",
    renamed={
        "n_layer": ("layers", 12),
        "n_embd": ("hidden", 768),
        "n_head": ("heads", 12),
        "n_inner": ("ffn_hidden", None),
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("max_positions", 1024),
        "tie_word_embeddings": ("tied", True),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
    },
    their_constants={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    our_constants={"name": "gpt", "gated": False, "bias": True, "moe.experts": 0},
)
LLAMA = Llama(
    "llama",
    "LlamaForCausalLM",
    renamed={**LLAMA_FIELDS, "attention_bias": ("bias", False)},
    their_constants=WHOLE_ROTATION,
    our_constants={"name": "llama", "gated": True, "moe.experts": 0},
)
MIXTRAL = Llama(
    "mixtral",
    "MixtralForCausalLM",
    renamed={
        **LLAMA_FIELDS,
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("ffn_hidden", 14336),
        "max_position_embeddings": ("max_positions", 131072),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "rope_theta": ("rope.theta", 1e6),
        "num_local_experts": ("moe.experts", 8),
        "num_experts_per_tok": ("moe.top_k", 2),
    },
    their_constants={**WHOLE_ROTATION, "sliding_window": None, "router_jitter_noise": 0},
    our_constants={"name": "llama", "gated": True, "bias": False},
)
T5 = TextToText(
    "t5",
    "T5ForConditionalGeneration",
    renamed={
        "num_layers": ("layers", 6),
        "num_decoder_layers": ("decoder_layers", None),
        "d_model": ("hidden", 512),
        "num_heads": ("heads", 8),
        "d_kv": ("head_size", 64),
        "d_ff": ("ffn_hidden", 2048),
        "vocab_size": ("vocab_size", 32128),
        "n_positions": ("max_positions", 512),
        "layer_norm_epsilon": ("norm_eps", 1e-6),
        "relative_attention_num_buckets": ("relative.buckets", 32),
        "relative_attention_max_distance": ("relative.max_distance", 128),
    },
    their_constants={"decoder_start_token_id": 0, "is_encoder_decoder": True},
    our_constants={"name": "t5", "bias": False},
)
ARCHITECTURES = {known.model_type: known for known in (GPT2, LLAMA, MIXTRAL, T5)}


def model_from(fields: Fields) -> ModelConfig:
    """The model that a `config.json` describes, with every size spelled out."""
    if (architecture := ARCHITECTURES.get(str(fields.get("model_type")))) is None:
        raise _unsupported("model_type", fields.get("model_type"), *ARCHITECTURES)
    try:
        model = _model_with(architecture.read(fields))
        return _model_with(_explicit(model))
    except ValidationError as error:
        detail = error.errors()[0]
        field = architecture.field_of(".".join(map(str, detail["loc"][1:])))
        raise MismatchError(f"{field} is {json.dumps(detail['input'])}: {detail['msg']}") from error


def fields_of(model: ModelConfig) -> Fields:
    """The `config.json` that describes `model`."""
    for key in ("provider", "attention", "mlp", "norm"):
        if (code := getattr(model, key)) is not None:
            raise MismatchError(f"model.{key}={code} is your own code")
    family = {"gpt": GPT2, "llama": MIXTRAL if model.moe.experts else LLAMA, "t5": T5}
    if model.name not in family:
        raise MismatchError(f"model.name={model.name} is not built in")
    return family[model.name].write(model)


def _explicit(model: ModelConfig) -> Keys:
    keys = {key.removeprefix("model."): value for key, value in model.architecture().items()}
    return keys | {
        "kv_heads": model.key_heads,
        "head_size": model.head_width,
        "ffn_hidden": model.mlp_width,
        "decoder_layers": model.decoder_blocks if model.encoder_decoder else None,
    }


def _model_with(keys: Keys) -> ModelConfig:
    return replace(Config(), {f"model.{key}": value for key, value in keys.items()}).model


def _activation(field: str, name: object) -> str:
    if (ours := (ACTIVATIONS | OTHER_SPELLINGS).get(str(name))) is None:
        raise _unsupported(field, name, *ACTIVATIONS)
    return ours


def _their_activation(model: ModelConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == model.activation)


def _unsupported(field: str, value: object, *supported: object) -> MismatchError:
    choices = " or ".join(map(json.dumps, supported))
    return MismatchError(f"{field} is {json.dumps(value)}, and Lockstep reproduces only {choices}")
