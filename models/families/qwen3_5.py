"""Qwen3.5 for text: a gated delta net in three layers of four, and gated attention in the last.

Its multimodal RoPE has three positions for a token. For text they are equal, which is plain RoPE.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from runner.config.delta_net import DeltaNetSizes
from runner.config.family import Family
from runner.config.model import LayerConfig, ModelConfig
from runner.config.nearest import nearest_divisors
from runner.config.schema import Config
from runner.models.families.llama import DEFAULTS, FIELDS, LlamaLike
from runner.models.families.qwen3 import QWEN3
from runner.models.huggingface.architecture import (
    FULL,
    Fields,
    Keys,
    Link,
    Multimodal,
    count_in,
    read_pattern,
)

if TYPE_CHECKING:
    from torch import nn

    from runner.distributed.mesh import Mesh

LINEAR = "linear_attention"  # in `layer_types`
QKV = ("query", "key", "value")


def qwen3_5(config: ModelConfig, mesh: "Mesh") -> "dict[str, nn.Module]":
    from runner.models.blocks import Embedding, Parts, decoder
    from runner.models.delta_net import DeltaNet
    from runner.models.gated_attention import GatedAttention
    from runner.models.norms import RMSNorm

    mixers = {i: DeltaNet for i in range(config.layers) if config.delta_net.is_in_layer(i)}
    parts = Parts(GatedAttention, norm=RMSNorm, mixers=mixers)
    return decoder(config, mesh, Embedding(config, mesh), parts)


def _sizes(model: ModelConfig) -> DeltaNetSizes:
    return model.delta_net.sizes(model.heads, model.head_width)


def _mixer_weights(layer: LayerConfig) -> int:
    if layer.delta_net.is_in_layer(layer.index):
        sizes = _sizes(layer)
        return (2 * sizes.keys + 3 * sizes.values + 2 * sizes.heads) * layer.hidden
    return (3 * layer.heads + 2 * layer.key_heads) * layer.head_width * layer.hidden


def _problems(config: Config) -> Iterator[str]:
    model, tp = config.model, config.parallel.tp
    if model.provider:
        return
    heads, key_heads, *_ = _sizes(model)
    if heads % key_heads:
        yield (
            f"model.delta_net.key_heads={key_heads} must divide model.delta_net.heads={heads}; try "
            f"{nearest_divisors('model.delta_net.key_heads', key_heads, heads)}"
        )
    elif key_heads % tp and "D" in model.delta_net.pattern[: model.layers]:
        yield (
            f"model.delta_net.key_heads={key_heads} doesn't divide by parallel.tp={tp}; try "
            f"{nearest_divisors('parallel.tp', tp, key_heads)}"
        )
    attending = [i for i in range(model.layers) if not model.delta_net.is_in_layer(i)]
    if model.attention and not attending:
        yield (
            f"model.attention={model.attention} has no effect, as model.delta_net.pattern="
            f"{model.delta_net.pattern} gives all {model.layers} layers a delta net; try "
            "model.delta_net.pattern=F"
        )
    if model.window and not any(model.for_layer(index).window for index in attending):
        yield (
            f"model.window_pattern={model.window_pattern} gives model.window={model.window} only "
            f"to the delta nets of model.delta_net.pattern={model.delta_net.pattern}, which have "
            "no window; try model.window=null"
        )


class Qwen35Architecture(LlamaLike):
    """A delta net's Q, K and V are one tensor, as are their convolutions. Attention's output gate
    is in `q_proj`, after each head's query."""

    def read(self, fields: Fields) -> Keys:
        layers = count_in(fields, "num_hidden_layers", 32)
        period = count_in(fields, "full_attention_interval", 4)
        letters = {LINEAR: "D", FULL: "F"}
        pattern = read_pattern(fields, layers, letters, lambda i: (i + 1) % period != 0)
        return super().read(fields) | {"delta_net.pattern": pattern}

    def write(self, model: ModelConfig) -> Fields:
        kinds = [LINEAR if model.delta_net.is_in_layer(i) else FULL for i in range(model.layers)]
        return super().write(model) | {"layer_types": kinds}

    def prefixes(self, model: ModelConfig) -> Mapping[str, str]:
        return {**self.weights, **DELTA_NET_WEIGHTS}

    def layer_prefixes(self, model: ModelConfig, index: int) -> Mapping[str, str]:
        return self.prefixes(model) if model.delta_net.is_in_layer(index) else self.weights

    def links(self, model: ModelConfig, name: str) -> list[Link]:
        if not (found := super().links(model, name)):
            return []
        (link,), module = found, name.split(".")[-2].removesuffix("_conv")
        if ".q_proj." in link.name:
            return [Link(link.name, part=int(module == "output_gate"), parts=2, groups=model.heads)]
        if ".linear_attn." in link.name and module in QKV:
            keys, values = _sizes(model).keys, _sizes(model).values
            return [Link(link.name, part=QKV.index(module), parts=3, sizes=(keys, keys, values))]
        return found


DELTA_NET_WEIGHTS = {
    f"blocks.#.attention.{ours}": f"model.layers.#.linear_attn.{theirs}"
    for ours, theirs in {
        **{f"{name}.": "in_proj_qkv." for name in QKV},
        **{f"{name}_conv.": "conv1d." for name in QKV},
        "output_gate.": "in_proj_z.",
        "beta.": "in_proj_b.",
        "time_step.": "in_proj_a.",
        "decay.": "",
        "norm.": "norm.",
        "out.": "out_proj.",
    }.items()
}
CONSTANTS = {"gated": True, "bias": False, "qk_norm": True, "zero_centered_norms": True}
QWEN3_5 = Qwen35Architecture(
    model_type="qwen3_5_text",
    class_name="Qwen3_5ForCausalLM",
    renamed={
        **FIELDS,
        "num_attention_heads": ("heads", 16),
        "num_key_value_heads": ("kv_heads", 4),
        "head_dim": ("head_size", 256),
        "intermediate_size": ("ffn_hidden", 12288),
        "vocab_size": ("vocab_size", 248320),
        "max_position_embeddings": ("max_positions", 32768),
        "partial_rotary_factor": ("rope.fraction", 0.25),
        "linear_num_value_heads": ("delta_net.heads", 32),
        "linear_num_key_heads": ("delta_net.key_heads", 16),
        "linear_value_head_dim": ("delta_net.head_size", 128),
        "linear_key_head_dim": ("delta_net.key_size", 128),
        "linear_conv_kernel_dim": ("delta_net.conv_width", 4),
    },
    their_constants={"attention_bias": False},
    our_constants={"name": "qwen3_5", **CONSTANTS},
    weights={
        **QWEN3.weights,
        "blocks.#.attention.output_gate.": "model.layers.#.self_attn.q_proj.",
    },
    multimodal=Multimodal("qwen3_5", other_parts=("visual.", "mtp.")),
)

FAMILY = Family(
    qwen3_5,
    defaults=DEFAULTS | CONSTANTS | {"norm_eps": 1e-6, "rope": {"theta": 1e7, "fraction": 0.25}},
    problems=_problems,
    huggingface=[QWEN3_5],
    head_groups=lambda model: math.gcd(model.key_heads, _sizes(model).key_heads),
    mixer_weights=_mixer_weights,
    fp32_weights=["*.A_log"],  # a decay is the exponential of its exponential
    rotary=True,
    delta_net=True,
)
