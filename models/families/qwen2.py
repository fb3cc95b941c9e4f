"""Qwen2 and Qwen2.5: a Llama with biases on the queries, keys and values."""

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families.llama import DEFAULTS, FIELDS, LLAMA, LlamaLike, llama
from runner.models.huggingface.architecture import (
    SLIDING,
    Fields,
    Keys,
    count_in,
    layer_types,
    read_windows,
)


class QwenArchitecture(LlamaLike):
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""

    def read(self, fields: Fields) -> Keys:
        window = fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
        layers = count_in(fields, "num_hidden_layers", 32)
        first = layers if window is None else count_in(fields, "max_window_layers", 28, least=0)
        return super().read(fields) | read_windows(fields, layers, window, lambda i: i >= first)

    def write(self, model: ModelConfig) -> Fields:
        types = layer_types(model)
        return super().write(model) | {
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window,
            "max_window_layers": [*types, SLIDING].index(SLIDING),
            "layer_types": types,
        }


QWEN2 = QwenArchitecture(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    renamed={
        **FIELDS,
        "num_key_value_heads": ("kv_heads", 32),
        "intermediate_size": ("ffn_hidden", 22016),
        "vocab_size": ("vocab_size", 151936),
        "max_position_embeddings": ("max_positions", 32768),
    },
    their_constants=LLAMA.their_constants | {"dual_chunk_attention_config": None},
    our_constants={"name": "qwen2", "gated": True, "bias": False, "qkv_bias": True},
    weights=LLAMA.weights,
)

FAMILY = Family(
    llama,
    defaults=DEFAULTS | {"qkv_bias": True, "norm_eps": 1e-6, "rope": {"theta": 1e6}},
    huggingface=[QWEN2],
    rotary=True,
)
