"""DeepSeek-V3: a Llama with latent attention, and with experts that a sigmoid chooses by groups."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.config.moe import MoeConfig, group_problems
from runner.config.schema import Config
from runner.models.families.llama import DEFAULTS, FIELDS, LLAMA, LONE_EXPERT, LlamaLike
from runner.models.families.qwen3 import QWEN3_MOE
from runner.models.huggingface.architecture import (
    Fields,
    Keys,
    MismatchError,
    count_in,
    unsupported,
)
from runner.models.huggingface.rope import read_rope

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


def deepseek_v3(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.latent_attention import LatentAttention
    from runner.models.norms import RMSNorm

    return decoder(config, mesh, Embedding(config, mesh), Parts(LatentAttention, norm=RMSNorm))


def problems(config: Config) -> Iterator[str]:
    model = config.model
    if model.has_latent and not model.latent_sizes.plain and not model.attention:
        yield (
            f"model.rope.fraction={model.rope.fraction:g} leaves no features of a key to "
            "come from the latent; try model.rope.fraction=0.5"
        )


def attention_weights(model: ModelConfig) -> int:
    sizes, queries = model.latent_sizes, model.heads * model.head_width
    rank, hidden = model.latent.query_rank, model.hidden
    return (
        (rank * (hidden + queries) if rank else hidden * queries)
        + hidden * (sizes.rank + sizes.rotary)
        + sizes.rank * model.heads * (sizes.plain + sizes.value)
        + model.heads * sizes.value * hidden
    )


class DeepseekArchitecture(LlamaLike):
    def read(self, fields: Fields) -> Keys:
        # Published folders name their own code too, but it is `transformers` that we reproduce.
        keys = super().read(fields | {"auto_map": None})
        plain = count_in(fields, "qk_nope_head_dim", 128)
        rotary = count_in(fields, "qk_rope_head_dim", 64)
        if fields.get("head_dim", rotary) != rotary:
            raise unsupported("head_dim", fields["head_dim"], rotary)
        return keys | {
            "head_size": plain + rotary,
            "rope.fraction": _fraction(rotary, plain + rotary),
            "rope.interleaved": bool(fields.get("rope_interleave", True)),
            **_read_experts(fields),
        }

    def write(self, model: ModelConfig) -> Fields:
        sizes, moe = model.latent_sizes, model.moe
        if moe.experts and not moe.shared_experts:
            raise self.lacks("moe.shared_experts", 0)
        return super().write(model) | {
            "num_key_value_heads": model.heads,
            "kv_lora_rank": sizes.rank,
            "qk_nope_head_dim": sizes.plain,
            "qk_rope_head_dim": sizes.rotary,
            "v_head_dim": sizes.value,
            "rope_interleave": model.rope.interleaved,
            "first_k_dense_replace": len(moe.dense_indices) if moe.experts else model.layers,
            "num_nextn_predict_layers": 0,
            **(_write_experts(model) if moe.experts else {}),
        }

    def rope_keys(self, fields: Fields, keys: Keys) -> Keys:
        return read_rope(fields, keys, scales_scores=True)

    def equivalents(self, model: ModelConfig) -> Keys:
        sizes = model.latent_sizes
        return {
            "rope.fraction": sizes.rotary,
            "latent.kv_rank": sizes.rank,
            "latent.value_size": sizes.value,
            "moe.balance": model.moe.balance != "loss",  # whether there is a bias
        }

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        query = "q_b_proj" if model.latent.query_rank else "q_proj"
        return {**self.weights, "blocks.#.attention.query.": f"model.layers.#.self_attn.{query}."}

    def leaves_out(self, model: ModelConfig, name: str) -> bool:
        """The layer after the last, which predicts a second token."""
        return name.startswith(f"layers.{model.layers}.")


def _fraction(rotary: int, head: int) -> float:
    """The `rope.fraction` that rotates `rotary` features, however its product is rounded."""
    fraction = rotary / head
    return fraction if int(head * fraction) == rotary else math.nextafter(fraction, 1)


# The counts that describe the experts: for each field, our key and the field's default.
EXPERT_COUNTS = {
    "n_routed_experts": ("experts", 256),
    "num_experts_per_tok": ("top_k", 8),
    "n_shared_experts": ("shared_experts", 1),
    "n_group": ("groups", 8),
    "topk_group": ("top_groups", 4),
}


def _read_experts(fields: Fields) -> Keys:
    dense = count_in(fields, "first_k_dense_replace", 3, least=0)
    if dense >= count_in(fields, "num_hidden_layers", 61):
        return {}
    moe: Keys = {key: count_in(fields, field, n) for field, (key, n) in EXPERT_COUNTS.items()}
    if next(group_problems(MoeConfig.model_construct(**moe)), None):
        groups = json.dumps({field: moe[key] for field, (key, _) in EXPERT_COUNTS.items()})
        raise MismatchError(f"n_group and topk_group don't fit the experts in {groups}")
    normalize = bool(fields.get("norm_topk_prob", True))
    if normalize and moe["top_k"] == 1:
        raise MismatchError(f"with norm_topk_prob, {LONE_EXPERT}")
    moe |= {
        "dense_layers": dense,
        "ffn_hidden": count_in(fields, "moe_intermediate_size", 2048),
        "normalize": normalize,
        "scale": fields.get("routed_scaling_factor", 2.5),
        "scoring": "sigmoid",
        # `transformers` has no balancing loss for this model, but a fine-tuning may want one.
        "balance": "both",
        "balance_weight": 0.0,
    }
    return {f"moe.{key}": value for key, value in moe.items()}


def _write_experts(model: ModelConfig) -> Fields:
    moe = model.moe
    return {field: getattr(moe, key) for field, (key, _) in EXPERT_COUNTS.items()} | {
        "topk_group": min(moe.top_groups, moe.groups),
        "moe_intermediate_size": model.expert_width,
        "norm_topk_prob": moe.normalizes,
        "routed_scaling_factor": moe.scale,
        **ROUTING,
    }


# `transformers` ignores these fields, but other libraries choose their routing by them.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
DEEPSEEK_V3 = DeepseekArchitecture(
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    renamed={
        **{field: to for field, to in FIELDS.items() if to[0] not in ("kv_heads", "head_size")},
        "num_hidden_layers": ("layers", 61),
        "hidden_size": ("hidden", 7168),
        "num_attention_heads": ("heads", 128),
        "intermediate_size": ("ffn_hidden", 18432),
        "vocab_size": ("vocab_size", 129280),
        "max_position_embeddings": ("max_positions", 4096),
        "q_lora_rank": ("latent.query_rank", 1536),
        "kv_lora_rank": ("latent.kv_rank", 512),
        "v_head_dim": ("latent.value_size", 128),
    },
    their_constants={"attention_bias": False, "partial_rotary_factor": 1, **ROUTING},
    our_constants={"name": "deepseek_v3", "gated": True, "bias": False},
    weights={
        **LLAMA.weights,
        "blocks.#.attention.query_down.": "model.layers.#.self_attn.q_a_proj.",
        "blocks.#.attention.query_norm.": "model.layers.#.self_attn.q_a_layernorm.",
        "blocks.#.attention.kv_down.": "model.layers.#.self_attn.kv_a_proj_with_mqa.",
        "blocks.#.attention.kv_norm.": "model.layers.#.self_attn.kv_a_layernorm.",
        "blocks.#.attention.kv_up.": "model.layers.#.self_attn.kv_b_proj.",
    },
    expert_weights={
        "blocks.#.mlp.router.bias": "model.layers.#.mlp.gate.e_score_correction_bias",
        **QWEN3_MOE.expert_weights,
        "blocks.#.mlp.shared.gate.": "model.layers.#.mlp.shared_experts.gate_proj.",
        "blocks.#.mlp.shared.up.": "model.layers.#.mlp.shared_experts.up_proj.",
        "blocks.#.mlp.shared.down.": "model.layers.#.mlp.shared_experts.down_proj.",
    },
)

FAMILY = Family(
    deepseek_v3,
    defaults={
        **DEFAULTS,
        "norm_eps": 1e-6,
        "rope": {"fraction": 0.5, "interleaved": True},
        "moe": {
            "experts": 8,
            "shared_experts": 1,
            "dense_layers": 1,
            "scoring": "sigmoid",
            "scale": 2.5,
            "balance": "both",
            "balance_weight": 1e-4,
        },
    },
    problems=problems,
    huggingface=[DEEPSEEK_V3],
    mixer_weights=attention_weights,
    fp32_weights=["*.router.*"],
    rotary=True,
    latent=True,
)
