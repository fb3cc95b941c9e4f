"""SmolLM3: a Llama without RoPE in every fourth layer."""

import json

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families.llama import DEFAULTS, LLAMA, LlamaArchitecture, llama
from runner.models.huggingface.architecture import (
    Fields,
    Keys,
    MismatchError,
    count_in,
    layer_types,
    read_windows,
    shortest_pattern,
)


class SmolLm3Architecture(LlamaArchitecture):
    """Without `layer_types`, it is the layers without RoPE that `use_sliding_window` applies to."""

    def read(self, fields: Fields) -> Keys:
        layers = count_in(fields, "num_hidden_layers", 36)
        letters = "".join("R" if rotates else "N" for rotates in _rotating(fields, layers))
        window = fields.get("sliding_window") if fields.get("use_sliding_window") else None
        windows = read_windows(fields, layers, window, lambda i: bool(window) and letters[i] == "N")
        return super().read(fields) | windows | {"rope.pattern": shortest_pattern(letters)}

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "no_rope_layers": [int(model.for_layer(i).rope.rotates) for i in range(model.layers)],
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window,
            "layer_types": layer_types(model),
            "pad_token_id": None,  # the default, 128004, may be beyond the vocabulary
        }


def _rotating(fields: Fields, layers: int) -> list[object]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if (listed := fields.get("no_rope_layers")) is None:
        interval = count_in(fields, "no_rope_layer_interval", 4)
        return [(i + 1) % interval for i in range(layers)]
    if not isinstance(listed, list) or len(listed) < layers:
        raise MismatchError(
            f"no_rope_layers is {json.dumps(listed)}, not a list of {layers} layers"
        )
    return listed[:layers]


SMOLLM3 = SmolLm3Architecture(
    model_type="smollm3",
    class_name="SmolLM3ForCausalLM",
    renamed={
        **LLAMA.renamed,
        "num_hidden_layers": ("layers", 36),
        "hidden_size": ("hidden", 2048),
        "num_attention_heads": ("heads", 16),
        "num_key_value_heads": ("kv_heads", 4),
        "vocab_size": ("vocab_size", 128256),
        "max_position_embeddings": ("max_positions", 32768),
        "tie_word_embeddings": ("tied", True),
        "rope_theta": ("rope.theta", 2e6),
    },
    their_constants=LLAMA.their_constants,
    our_constants=LLAMA.our_constants | {"name": "smollm3"},
    weights=LLAMA.weights,
)

FAMILY = Family(
    llama,
    defaults=DEFAULTS | {"tied": True, "norm_eps": 1e-6, "rope": {"theta": 2e6, "pattern": "RRRN"}},
    huggingface=[SMOLLM3],
    rotary=True,
)
