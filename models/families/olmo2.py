"""OLMo-2: a Llama whose norms follow each branch, with a QK-norm over all heads together."""

from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families.llama import DEFAULTS, FIELDS, LLAMA, LlamaLike
from runner.models.families.qwen3 import QWEN3

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


def olmo2(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.norms import RMSNorm
    from runner.models.rope import RotaryAttention

    parts = Parts(RotaryAttention, norm=RMSNorm, pre_norm=False, post_norm=True)
    return decoder(config, mesh, Embedding(config, mesh), parts)


OLMO2 = LlamaLike(
    model_type="olmo2",
    class_name="Olmo2ForCausalLM",
    renamed=FIELDS | {"vocab_size": ("vocab_size", 50304), "rms_norm_eps": ("norm_eps", 1e-5)},
    their_constants=LLAMA.their_constants | {"attention_bias": False},
    our_constants={"name": "olmo2", "gated": True, "bias": False, "qk_norm": "projection"},
    weights={
        **QWEN3.weights,
        "blocks.#.attention_post_norm.": "model.layers.#.post_attention_layernorm.",
        "blocks.#.mlp_post_norm.": "model.layers.#.post_feedforward_layernorm.",
    },
)

FAMILY = Family(
    olmo2,
    defaults=DEFAULTS | {"qk_norm": "projection", "norm_eps": 1e-6, "rope": {"theta": 5e5}},
    huggingface=[OLMO2],
    rotary=True,
)
