"""Qwen3: a Llama with an RMSNorm over each head of the queries and keys, dense or with experts."""

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families.llama import DEFAULTS, LLAMA, LONE_EXPERT, RoutedArchitecture, llama
from runner.models.families.qwen2 import QWEN2, QwenArchitecture
from runner.models.huggingface.architecture import (
    Fields,
    Keys,
    MismatchError,
    count_in,
    unsupported,
)


class Qwen3MoeArchitecture(RoutedArchitecture):
    """A layer is dense if it is listed, or isn't a `decoder_sparse_step`-th one."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        if keys["moe.top_k"] == 1 and keys["moe.normalize"]:
            raise MismatchError(f"with norm_topk_prob, {LONE_EXPERT}")
        if not isinstance(listed := fields.get("mlp_only_layers") or [], list):
            raise unsupported("mlp_only_layers", listed, [])
        layers = count_in(fields, "num_hidden_layers", 24)
        step = count_in(fields, "decoder_sparse_step", 1)
        dense = [i for i in range(layers) if i in listed or (i + 1) % step]
        experts = fields.get("num_local_experts", keys["moe.experts"])  # its name in version 5
        return keys | {
            "moe.experts": 0 if len(dense) == layers else experts,
            "moe.dense_layers": len(dense) if dense == [*range(len(dense))] else dense,
            "window": keys["window"] if fields.get("use_sliding_window") else None,
        }

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "moe_intermediate_size": model.expert_width,
            "norm_topk_prob": model.moe.normalizes,
            "mlp_only_layers": sorted(model.moe.dense_indices),
            "use_sliding_window": model.window is not None,
        }


QWEN3 = QwenArchitecture(
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    renamed={**QWEN2.renamed, "head_dim": ("head_size", 128)},
    their_constants=QWEN2.their_constants | {"attention_bias": False},
    our_constants={"name": "qwen3", "gated": True, "bias": False, "qk_norm": True},
    weights={
        **LLAMA.weights,
        "blocks.#.attention.query_norm.": "model.layers.#.self_attn.q_norm.",
        "blocks.#.attention.key_norm.": "model.layers.#.self_attn.k_norm.",
    },
)
QWEN3_MOE = Qwen3MoeArchitecture(
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    renamed={
        **QWEN2.renamed,
        "num_hidden_layers": ("layers", 24),
        "hidden_size": ("hidden", 2048),
        "num_key_value_heads": ("kv_heads", 4),
        "intermediate_size": ("ffn_hidden", 6144),
        "sliding_window": ("window", 4096),
        "num_experts": ("moe.experts", 128),
        "num_experts_per_tok": ("moe.top_k", 8),
        "moe_intermediate_size": ("moe.ffn_hidden", 768),
        "norm_topk_prob": ("moe.normalize", False),
    },
    their_constants=QWEN3.their_constants,
    our_constants=QWEN3.our_constants,
    weights=QWEN3.weights,
    expert_weights={
        "blocks.#.mlp.router.": "model.layers.#.mlp.gate.",
        "blocks.#.mlp.gate.": "model.layers.#.mlp.experts.*.gate_proj.",
        "blocks.#.mlp.up.": "model.layers.#.mlp.experts.*.up_proj.",
        "blocks.#.mlp.down.": "model.layers.#.mlp.experts.*.down_proj.",
    },
)

FAMILY = Family(
    llama,
    defaults=DEFAULTS | {"qk_norm": True, "norm_eps": 1e-6, "rope": {"theta": 1e6}},
    huggingface=[QWEN3, QWEN3_MOE],
    rotary=True,
)
