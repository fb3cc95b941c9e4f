"""GPT-2: learned positions, LayerNorm and biases."""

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

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh


def gpt(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import EmbeddingWithPositions, Parts, decoder

    return decoder(config, mesh, EmbeddingWithPositions(config, mesh), Parts())


class Gpt2Architecture(Architecture):
    """`transformers` fuses the query, key and value, and transposes the blocks' linear layers."""

    def read(self, fields: Fields) -> Keys:
        name = fields.get("activation_function", "gelu_new")
        return super().read(fields) | {"activation": our_activation("activation_function", name)}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "activation_function": their_activation(model),
            "embd_pdrop": model.dropout,
            "resid_pdrop": model.dropout,
            "attn_pdrop": model.attention_dropout,
        }

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        if not (found := super().links(model, name)):
            return []
        theirs = found[0].name
        transposed = theirs.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
        if ".c_attn." not in theirs:
            return [Link(theirs, transposed=transposed)]
        part = ("query", "key", "value").index(name.split(".")[3])
        return [Link(theirs, transposed=transposed, part=part, parts=3)]


GPT2 = Gpt2Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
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
    our_constants={"name": "gpt"},
    weights={
        "embedding.tokens.": "transformer.wte.",
        "embedding.positions": "transformer.wpe.weight",
        "blocks.#.attention_norm.": "transformer.h.#.ln_1.",
        "blocks.#.attention.query.": "transformer.h.#.attn.c_attn.",
        "blocks.#.attention.key.": "transformer.h.#.attn.c_attn.",
        "blocks.#.attention.value.": "transformer.h.#.attn.c_attn.",
        "blocks.#.attention.out.": "transformer.h.#.attn.c_proj.",
        "blocks.#.mlp_norm.": "transformer.h.#.ln_2.",
        "blocks.#.mlp.up.": "transformer.h.#.mlp.c_fc.",
        "blocks.#.mlp.down.": "transformer.h.#.mlp.c_proj.",
        "head.norm.": "transformer.ln_f.",
        "head.output.": "lm_head.",
    },
)

FAMILY = Family(gpt, huggingface=[GPT2], learns_positions=True)
