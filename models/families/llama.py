"""Llama: rotary positions, RMSNorm and SwiGLU, without biases. With experts it is Mixtral."""

from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    MismatchError,
    explicit_keys,
    our_activation,
    their_activation,
    unsupported,
)

if TYPE_CHECKING:
    from torch import nn

    from runner.parallel.mesh import Mesh


# The fields of Llama 3's rotary scaling in a config.json, and our keys for them.
LLAMA_3_SCALING = {
    "factor": "rope.factor",
    "low_freq_factor": "rope.low_freq_factor",
    "high_freq_factor": "rope.high_freq_factor",
    "original_max_position_embeddings": "rope.original_positions",
}


def llama(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.norms import RMSNorm
    from runner.models.rope import RotaryAttention

    return decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention, norm=RMSNorm))


class LlamaArchitecture(Architecture):
    """`transformers` has separate fields for the MLP's biases, and nests the rotary settings."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        if fields.get("mlp_bias", False) != keys["bias"]:
            raise unsupported("mlp_bias", fields.get("mlp_bias", False), keys["bias"])
        if keys.get("moe.top_k") == 1:
            raise MismatchError(
                "num_experts_per_tok is 1; transformers normalizes that expert's weight to 1, "
                "and Lockstep doesn't"
            )
        activation = our_activation("hidden_act", fields.get("hidden_act", "silu"))
        return keys | {"activation": activation} | self._read_rope(fields, keys["rope.theta"])

    def write(self, model: ModelConfig) -> Fields:
        if model.moe.experts and model.moe.top_k == 1:
            raise self.lacks("moe.top_k", 1)
        if model.hidden % model.heads:
            raise self.lacks("hidden", model.hidden)
        keys = explicit_keys(model)
        scaling = {field: keys[key] for field, key in LLAMA_3_SCALING.items()}
        return super().write(model) | {
            "hidden_act": their_activation(model),
            "mlp_bias": model.bias,
            "attention_dropout": model.attention_dropout,
            "rope_scaling": None if model.rope.factor == 1 else {"rope_type": "llama3", **scaling},
        }

    @staticmethod
    def _read_rope(fields: Fields, theta: object) -> Keys:
        """`transformers` 4 calls these settings `rope_scaling`, and 5 `rope_parameters`."""
        field = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        if not isinstance(rope := fields.get(field) or {}, dict):
            raise unsupported(field, rope, None)
        if rope.get("partial_rotary_factor", 1) != 1:
            raise unsupported(f"{field}.partial_rotary_factor", rope["partial_rotary_factor"], 1)
        keys = {"rope.theta": rope.get("rope_theta", theta)}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "llama3":
            return keys | {key: rope.get(name) for name, key in LLAMA_3_SCALING.items()}
        if kind != "default":
            raise unsupported(f"{field}.rope_type", kind, "default", "llama3")
        return keys


LLAMA = LlamaArchitecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    renamed={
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
        "attention_bias": ("bias", False),
    },
    their_constants={"rope_interleaved": False, "partial_rotary_factor": 1},
    our_constants={"name": "llama", "gated": True, "moe.experts": 0},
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
MIXTRAL = LlamaArchitecture(
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    renamed={
        **{field: key for field, key in LLAMA.renamed.items() if field != "attention_bias"},
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("ffn_hidden", 14336),
        "max_position_embeddings": ("max_positions", 131072),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "rope_theta": ("rope.theta", 1e6),
        "num_local_experts": ("moe.experts", 8),
        "num_experts_per_tok": ("moe.top_k", 2),
    },
    their_constants={**LLAMA.their_constants, "sliding_window": None, "router_jitter_noise": 0},
    our_constants={"name": "llama", "gated": True, "bias": False},
    weights={
        **LLAMA.weights,
        "blocks.#.mlp.router.": "model.layers.#.block_sparse_moe.gate.",
        "blocks.#.mlp.gate.": "model.layers.#.block_sparse_moe.experts.*.w1.",
        "blocks.#.mlp.down.": "model.layers.#.block_sparse_moe.experts.*.w2.",
        "blocks.#.mlp.up.": "model.layers.#.block_sparse_moe.experts.*.w3.",
    },
)

FAMILY = Family(
    llama,
    defaults={"activation": "silu", "gated": True, "bias": False, "tied": False},
    huggingface=[LLAMA, MIXTRAL],
    rotary=True,
)
