"""Mistral: a Llama with a sliding window in every layer."""

from runner.config.family import Family
from runner.models.families.llama import DEFAULTS, FIELDS, LLAMA, LlamaLike, llama

MISTRAL = LlamaLike(
    model_type="mistral",
    class_name="MistralForCausalLM",
    renamed={
        **FIELDS,
        "num_key_value_heads": ("kv_heads", 8),
        "intermediate_size": ("ffn_hidden", 14336),
        "max_position_embeddings": ("max_positions", 131072),
        "sliding_window": ("window", 4096),
    },
    their_constants=LLAMA.their_constants | {"layer_types": None},  # with them it is a Ministral
    our_constants={"name": "mistral", "gated": True, "bias": False},
    weights=LLAMA.weights,
)

FAMILY = Family(llama, defaults=DEFAULTS | {"window": 4096}, huggingface=[MISTRAL], rotary=True)
