"""Llama: rotary positions, RMSNorm and SwiGLU, without biases. With experts it is Mixtral."""

import json
import math
from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    MismatchError,
    count_in,
    our_activation,
    their_activation,
    unsupported,
)
from runner.models.huggingface.rope import read_rope, write_scaling

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


LONE_EXPERT = (
    "num_experts_per_tok is 1; transformers normalizes that expert's weight to 1, "
    "and Lockstep doesn't"
)


def llama(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.norms import RMSNorm
    from runner.models.rope import RotaryAttention

    return decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention, norm=RMSNorm))


class LlamaLike(Architecture):
    """What Llama shares with its descendants: the activation's and RoPE's fields."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        activation = our_activation("hidden_act", fields.get("hidden_act", "silu"))
        return keys | {"activation": activation} | self.rope_keys(fields, keys)

    def rope_keys(self, fields: Fields, keys: Keys) -> Keys:
        return read_rope(fields, keys)

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "hidden_act": their_activation(model),
            "attention_dropout": model.attention_dropout,
            **write_scaling(model.rope),
        }


class LlamaArchitecture(LlamaLike):
    """`transformers` has a separate field for the MLP's biases."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        if fields.get("mlp_bias", False) != keys["bias"]:
            raise unsupported("mlp_bias", fields.get("mlp_bias", False), keys["bias"])
        return keys

    def write(self, model: ModelConfig) -> Fields:
        if model.hidden % model.heads:
            raise self.lacks("hidden", model.hidden)
        return super().write(model) | {"mlp_bias": model.bias}


class RoutedArchitecture(LlamaLike):
    """With experts. The balancing loss of `transformers` is `top_k` times ours."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        weight = fields.get("router_aux_loss_coef", 0.001)
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise MismatchError(f"router_aux_loss_coef is {json.dumps(weight)}, not a weight")
        top_k = count_in(fields, "num_experts_per_tok", keys["moe.top_k"])
        return keys | {"moe.balance_weight": weight * top_k}

    def write(self, model: ModelConfig) -> Fields:
        weight = float(f"{model.moe.balance_weight / model.moe.top_k:.15g}")  # undoes the rounding
        return super().write(model) | {"router_aux_loss_coef": weight}


class MixtralArchitecture(RoutedArchitecture):
    def read(self, fields: Fields) -> Keys:
        if fields.get("num_experts_per_tok") == 1:
            raise MismatchError(LONE_EXPERT)
        return super().read(fields)

    def write(self, model: ModelConfig) -> Fields:
        if model.moe.top_k == 1:
            raise self.lacks("moe.top_k", 1)
        return super().write(model) | {"intermediate_size": model.expert_width}


# The fields that Llama's descendants have too. Each gives its own defaults where they differ.
FIELDS = {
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
DEFAULTS = {"activation": "silu", "gated": True, "bias": False, "tied": False}

LLAMA = LlamaArchitecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    renamed=FIELDS | {"attention_bias": ("bias", False)},
    their_constants={"rope_interleaved": False, "partial_rotary_factor": 1},
    our_constants={"name": "llama", "gated": True},
    weights={
        "embedding.tokens.": "model.embed_tokens.",
        "blocks.#.attention_norm.": "model.layers.#.input_layernorm.",
        "blocks.#.attention.query.": "model.layers.#.self_attn.q_proj.",
        "blocks.#.attention.key.": "model.layers.#.self_attn.k_proj.",
        "blocks.#.attention.value.": "model.layers.#.self_attn.v_proj.",
        "blocks.#.attention.out.": "model.layers.#.self_attn.o_proj.",
        "blocks.#.mlp_norm.": "model.layers.#.post_attention_layernorm.",
        "blocks.#.mlp.gate.": "model.layers.#.mlp.gate_proj.",
        "blocks.#.mlp.up.": "model.layers.#.mlp.up_proj.",
        "blocks.#.mlp.down.": "model.layers.#.mlp.down_proj.",
        "head.norm.": "model.norm.",
        "head.output.": "lm_head.",
    },
)
MIXTRAL = MixtralArchitecture(
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    renamed={
        **FIELDS,
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("ffn_hidden", 14336),
        "max_position_embeddings": ("max_positions", 131072),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "rope_theta": ("rope.theta", 1e6),
        "sliding_window": ("window", None),
        "num_local_experts": ("moe.experts", 8),
        "num_experts_per_tok": ("moe.top_k", 2),
    },
    their_constants=LLAMA.their_constants | {"router_jitter_noise": 0},
    our_constants={"name": "llama", "gated": True, "bias": False},
    weights=LLAMA.weights,
    expert_weights={
        "blocks.#.mlp.router.": "model.layers.#.block_sparse_moe.gate.",
        "blocks.#.mlp.gate.": "model.layers.#.block_sparse_moe.experts.*.w1.",
        "blocks.#.mlp.down.": "model.layers.#.block_sparse_moe.experts.*.w2.",
        "blocks.#.mlp.up.": "model.layers.#.block_sparse_moe.experts.*.w3.",
    },
)

FAMILY = Family(llama, defaults=DEFAULTS, huggingface=[LLAMA, MIXTRAL], rotary=True)
