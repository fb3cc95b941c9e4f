"""OLMo 3: an OLMo-2 with three sliding layers to a full one. Only the full ones stretch RoPE."""

from runner.config.family import Family
from runner.config.model import ModelConfig
from runner.models.families import olmo2
from runner.models.families.llama import LlamaLike
from runner.models.huggingface.architecture import (
    FULL,
    SLIDING,
    Fields,
    Keys,
    count_in,
    layer_types,
    read_windows,
    section,
)
from runner.models.huggingface.rope import read_rope_by_layer_type, write_rope_by_layer_type

THETA, WINDOW = 5e5, 4096


class Olmo3Architecture(LlamaLike):
    def read(self, fields: Fields) -> Keys:
        keys, layers = super().read(fields), count_in(fields, "num_hidden_layers", 32)
        return keys | read_windows(fields, layers, keys["window"], lambda i: (i + 1) % 4 != 0)

    def write(self, model: ModelConfig) -> Fields:
        return super().write(model) | {
            "sliding_window": model.window or WINDOW,  # `transformers` needs one even if unused
            "layer_types": layer_types(model),
            **write_rope_by_layer_type(model.rope),
        }

    def rope_keys(self, fields: Fields, keys: Keys) -> Keys:
        """A file that has one base for all layers means what the version that wrote it did.

        Version 4 gives `rope_theta` to both types of layer, and version 5 to the full ones alone.
        Its first releases saved one flat `rope_parameters`.
        """
        parameters = section(fields, "rope_parameters")
        if parameters and parameters.keys().isdisjoint((FULL, SLIDING)):
            fields = fields | {"rope_parameters": {FULL: parameters}}
            local_theta = parameters.get("rope_theta", keys["rope.theta"])
        else:
            is_of_version_4 = str(fields.get("transformers_version")).startswith("4.")
            local_theta = keys["rope.theta"] if is_of_version_4 else THETA
        keys = keys | {"rope.local_theta": local_theta}
        return read_rope_by_layer_type(fields, keys, may_scale_all=True)


OLMO3 = Olmo3Architecture(
    model_type="olmo3",
    class_name="Olmo3ForCausalLM",
    renamed={
        **olmo2.OLMO2.renamed,
        "rope_theta": ("rope.theta", THETA),
        "sliding_window": ("window", WINDOW),
    },
    their_constants=olmo2.OLMO2.their_constants,
    our_constants=olmo2.OLMO2.our_constants | {"name": "olmo3"},
    weights=olmo2.OLMO2.weights,
)

FAMILY = Family(
    olmo2.olmo2,
    defaults={
        **olmo2.FAMILY.defaults,
        "window": WINDOW,
        "window_pattern": "SSSF",
        "rope": {"theta": THETA, "local_theta": THETA},
    },
    huggingface=[OLMO3],
    rotary=True,
)
