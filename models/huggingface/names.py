"""Where `transformers` keeps each of our weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from runner.config.model import ModelConfig

# The start of our name, and theirs. `#` stands for a layer's number, and `*` for an expert's.
GPT2 = {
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
}
LLAMA = {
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
}
MIXTRAL = LLAMA | {
    "blocks.#.mlp.router.": "model.layers.#.block_sparse_moe.gate.",
    "blocks.#.mlp.gate.": "model.layers.#.block_sparse_moe.experts.*.w1.",
    "blocks.#.mlp.down.": "model.layers.#.block_sparse_moe.experts.*.w2.",
    "blocks.#.mlp.up.": "model.layers.#.block_sparse_moe.experts.*.w3.",
}
FUSED = ("query", "key", "value")  # in the order in which GPT-2's `c_attn` holds them

# Files may hold these too. The model computes them itself or, the last, never uses it.
NOT_WEIGHTS = re.compile(
    r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq|EncDecAttention\.relative_attention_bias\.weight)"
)


@dataclass(frozen=True)
class Link:
    """Their tensor that holds one of ours, or one expert's part of it."""

    name: str
    expert: int | None = None
    transposed: bool = False  # GPT-2 stores [inputs, outputs]
    part: int = 0  # theirs is `parts` of ours, one after the other along our first dimension
    parts: int = 1


def links_of(model: ModelConfig, name: str) -> list[Link]:
    """Where our tensor `name` is, or nothing if `transformers` has no such weight."""
    for ours, theirs in _prefixes(model).items():
        if match := re.match(re.escape(ours).replace(r"\#", r"(\d+)"), name):
            theirs = theirs.replace("#", "".join(match.groups())) + name[match.end() :]
            if "*" in theirs:
                return [Link(theirs.replace("*", str(e)), e) for e in range(model.moe.experts)]
            transposed = re.search(r"\.c_\w+\.weight$", theirs) is not None
            if ".c_attn." in theirs:
                return [Link(theirs, None, transposed, FUSED.index(name.split(".")[3]), len(FUSED))]
            return [Link(theirs, None, transposed)]
    return []


def embedding_names(model: ModelConfig) -> list[str]:
    """All names under which a file may hold the embedding, the usual one first."""
    (usual,) = links_of(model, "embedding.tokens.weight")
    stacks = ("encoder", "decoder") if model.encoder_decoder else ()
    others = [f"{stack}.embed_tokens.weight" for stack in stacks]
    return [usual.name, *others, *(["lm_head.weight"] if model.tied else [])]


def _prefixes(model: ModelConfig) -> Mapping[str, str]:
    if model.encoder_decoder:
        return _t5(model.gated)
    return GPT2 if model.name == "gpt" else MIXTRAL if model.moe.experts else LLAMA


def _t5(gated: bool) -> dict[str, str]:
    names = {
        "embedding.tokens.": "shared.",
        "decoder_embedding.encoder_norm.": "encoder.final_layer_norm.",
        "head.norm.": "decoder.final_layer_norm.",
        "head.output.": "lm_head.",
    }
    attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
    mlp = {"gate": "wi_0", "up": "wi_1" if gated else "wi", "down": "wo"}
    kinds = {
        "attention": ("SelfAttention", attention),
        "cross_attention": ("EncDecAttention", attention),
        "mlp": ("DenseReluDense", mlp),
    }
    for stack, sublayers in (("encoder", ["attention", "mlp"]), ("decoder", list(kinds))):
        ours, theirs = f"{stack}.#", f"{stack}.block.#.layer"
        names[f"{ours}.position_bias."] = f"{theirs}.0.SelfAttention.relative_attention_bias."
        for index, sublayer in enumerate(sublayers):
            module, linears = kinds[sublayer]
            names[f"{ours}.{sublayer}_norm."] = f"{theirs}.{index}.layer_norm."
            for our_name, their_name in linears.items():
                names[f"{ours}.{sublayer}.{our_name}."] = f"{theirs}.{index}.{module}.{their_name}."
    return names
