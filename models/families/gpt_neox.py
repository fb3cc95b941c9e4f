"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on a part of each head."""

from typing import TYPE_CHECKING

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import (
    Architecture,
    Fields,
    Keys,
    Link,
    our_activation,
    their_activation,
)
from runner.models.huggingface.rope import read_rope, write_scaling

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


def gpt_neox(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.rope import RotaryAttention

    return decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention))


class GptNeoxArchitecture(Architecture):
    """`transformers` fuses the query, key and value, head by head."""

    def read(self, fields: Fields) -> Keys:
        keys = super().read(fields)
        activation = our_activation("hidden_act", fields.get("hidden_act", "gelu"))
        return keys | {"activation": activation} | read_rope(fields, keys)

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "hidden_act": their_activation(model),
            "hidden_dropout": model.dropout,
            "attention_dropout": model.attention_dropout,
            **write_scaling(model.rope),
        }

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        found = super().links(model, name)
        if not found or ".query_key_value." not in found[0].name:
            return found
        part = ("query", "key", "value").index(name.split(".")[3])
        return [Link(found[0].name, part=part, parts=3, groups=model.heads)]


GPT_NEOX = GptNeoxArchitecture(
    model_type="gpt_neox",
    class_name="GPTNeoXForCausalLM",
    renamed={
        "num_hidden_layers": ("layers", 44),
        "hidden_size": ("hidden", 6144),
        "num_attention_heads": ("heads", 64),
        "intermediate_size": ("ffn_hidden", 24576),
        "vocab_size": ("vocab_size", 50432),
        "max_position_embeddings": ("max_positions", 2048),
        "tie_word_embeddings": ("tied", False),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "use_parallel_residual": ("parallel_residual", True),
        "rotary_emb_base": ("rope.theta", 1e4),
        "rotary_pct": ("rope.fraction", 0.25),
    },
    their_constants={"attention_bias": True},
    our_constants={"name": "gpt_neox"},
    weights={
        "embedding.tokens.": "gpt_neox.embed_in.",
        "blocks.#.attention_norm.": "gpt_neox.layers.#.input_layernorm.",
        "blocks.#.attention.query.": "gpt_neox.layers.#.attention.query_key_value.",
        "blocks.#.attention.key.": "gpt_neox.layers.#.attention.query_key_value.",
        "blocks.#.attention.value.": "gpt_neox.layers.#.attention.query_key_value.",
        "blocks.#.attention.out.": "gpt_neox.layers.#.attention.dense.",
        "blocks.#.mlp_norm.": "gpt_neox.layers.#.post_attention_layernorm.",
        "blocks.#.mlp.up.": "gpt_neox.layers.#.mlp.dense_h_to_4h.",
        "blocks.#.mlp.down.": "gpt_neox.layers.#.mlp.dense_4h_to_h.",
        "head.norm.": "gpt_neox.final_layer_norm.",
        "head.output.": "embed_out.",
    },
)

FAMILY = Family(
    gpt_neox,
    defaults={"parallel_residual": True, "tied": False, "rope": {"fraction": 0.25}},
    huggingface=[GPT_NEOX],
    rotary=True,
)
