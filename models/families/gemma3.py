"""Gemma 3 for text: norms on both sides of each branch, and five local layers to a global one."""

from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families.llama import FIELDS
from runner.models.families.olmo2 import OLMO2
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    Multimodal,
    count_in,
    layer_types,
    our_activation,
    read_windows,
    their_activation,
    unsupported,
)
from runner.models.huggingface.rope import read_rope_by_layer_type, write_scaling

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


def gemma3(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Parts, ScaledEmbedding, decoder
    from runner.models.norms import RMSNorm
    from runner.models.rope import RotaryAttention

    parts = Parts(RotaryAttention, norm=RMSNorm, post_norm=True)
    return decoder(config, mesh, ScaledEmbedding(config, mesh), parts)


class Gemma3Architecture(Architecture):
    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        if bidirectional := fields.get("use_bidirectional_attention"):
            raise unsupported("use_bidirectional_attention", bidirectional, False)
        name = fields.get("hidden_activation", "gelu_pytorch_tanh")
        keys["activation"] = our_activation("hidden_activation", name)
        keys["attention_scale"] = count_in(fields, "query_pre_attn_scalar", 256) ** -0.5
        layers = count_in(fields, "num_hidden_layers", 26)
        period = count_in(fields, "sliding_window_pattern", 6)
        keys |= read_windows(fields, layers, keys["window"], lambda i: (i + 1) % period != 0)
        return keys | read_rope_by_layer_type(fields, keys)

    def write(self, model: ModelConfig) -> Fields:
        activation = their_activation(model).replace("gelu_new", "gelu_pytorch_tanh")
        if model.hidden % model.heads:
            raise self.lacks("hidden", model.hidden)
        return super().write(model) | {
            "hidden_activation": activation,
            "attention_dropout": model.attention_dropout,
            "query_pre_attn_scalar": max(1, round(model.score_scale**-2)),
            "sliding_window": model.window or 1,  # `transformers` needs one even if unused
            "layer_types": layer_types(model),
            "rope_local_base_freq": model.rope.local_theta or model.rope.theta,
            **write_scaling(model.rope),
        }


CONSTANTS = {"gated": True, "bias": False, "qk_norm": True, "zero_centered_norms": True}
GEMMA3 = Gemma3Architecture(
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    renamed={
        **FIELDS,
        "num_hidden_layers": ("layers", 26),
        "hidden_size": ("hidden", 2304),
        "num_attention_heads": ("heads", 8),
        "num_key_value_heads": ("kv_heads", 4),
        "head_dim": ("head_size", 256),
        "intermediate_size": ("ffn_hidden", 9216),
        "vocab_size": ("vocab_size", 262208),
        "max_position_embeddings": ("max_positions", 131072),
        "tie_word_embeddings": ("tied", True),
        "rope_theta": ("rope.theta", 1e6),
        "rope_local_base_freq": ("rope.local_theta", 1e4),
        "sliding_window": ("window", 4096),
        "final_logit_softcapping": ("logit_cap", None),
    },
    their_constants=OLMO2.their_constants | {"attn_logit_softcapping": None},
    our_constants={"name": "gemma3", **CONSTANTS},
    weights={**OLMO2.weights, "blocks.#.mlp_norm.": "model.layers.#.pre_feedforward_layernorm."},
    multimodal=Multimodal(
        "gemma3",
        other_parts=("vision_tower.", "multi_modal_projector."),
        text_module="model.language_model",
        ignored=("final_logit_softcapping",),
    ),
)

FAMILY = Family(
    gemma3,
    defaults={
        **CONSTANTS,
        "activation": "gelu_tanh",
        "norm_eps": 1e-6,
        "window": 1024,
        "window_pattern": "SSSSSF",
        "rope": {"theta": 1e6, "local_theta": 1e4},
    },
    huggingface=[GEMMA3],
    rotary=True,
)
