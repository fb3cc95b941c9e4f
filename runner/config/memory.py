"""What a rank must hold of the weights and their state, as far as the keys alone can tell."""

import re

from runner.config.model import ModelConfig
from runner.config.schema import Config

GIB = 2**30
# The most GiB that a GPU has, by a part of the name that sites give it. The first match wins.
GPU_GIB = (
    ("b300", 288), ("b200", 192), ("gh200", 144), ("h200", 141), ("h100", 94), ("h800", 94),
    ("a100", 80), ("a800", 80), ("l40", 48), ("a40", 48), ("a6000", 48), ("v100", 32),
    ("a30", 24), ("a10", 24), ("l4", 24), ("4090", 24), ("3090", 24), ("t4", 16), ("p100", 16),
    ("mi355", 288), ("mi325", 256), ("mi300", 192), ("mi250", 128), ("mi210", 64),
)  # fmt: skip
LARGEST_GPU_GIB = max(size for _, size in GPU_GIB)
# The fp32 values that an optimizer keeps for each weight. Of any other we can't tell.
MOMENTS = {"adamw": 2, "muon": 1}


def gpu_gib(gpu_type: str) -> int | None:
    """The memory of the GPU that Slurm calls `gpu_type`, such as `h100` or `a100-sxm4-40gb`."""
    name = gpu_type.lower()
    if stated := re.search(r"(\d+)gb", name):
        return int(stated[1])
    return next((size for part, size in GPU_GIB if re.search(rf"{part}(?!\d)", name)), None)


def bytes_per_weight(config: Config, *, expert: bool, frozen: bool, moments: int) -> float:
    """The share that falls to a rank, of one of the model's weights with all of its state."""
    layout, ddp = config.parallel, config.ddp
    itemsize, is_fsdp = 4 if config.precision.name == "fp32" else 2, ddp.name == "fsdp"
    # The passes use a copy in the compute dtype, and the gradient. Updates use the master weight,
    # the moments and the EMA, which ZeRO shards. FSDP shards all of them.
    used, updated = itemsize + 4, 4 * ((itemsize < 4) + moments + (config.ema.decay is not None))
    if frozen:
        used, updated = itemsize, 0
    if is_fsdp and not ddp.keep_gathered:
        used, updated = 0, used + updated
    shards = (is_fsdp and ddp.shard_size) or layout.replicas if is_fsdp or config.optim.zero else 1
    ep = layout.ep if expert else 1
    return (used + updated / max(1, shards // ep)) / (ep * layout.tp * layout.pp)


def least_bytes(config: Config) -> float:
    """A lower bound on the fullest rank's memory, which counts no activations."""
    if config.precision.name == "auto":  # with little sharding, it is fp32 that takes less
        named = (config.precision.model_copy(update={"name": name}) for name in ("fp32", "bf16"))
        return min(least_bytes(config.model_copy(update={"precision": each})) for each in named)
    frozen = not config.purpose.optimizes or bool(config.train.freeze or config.model.lora.rank)
    moments = MOMENTS.get(config.optim.name, 0)
    return sum(
        count * bytes_per_weight(config, expert=expert, frozen=frozen, moments=moments)
        for expert, count in zip((False, True), least_weights(config.model), strict=True)
    )


def least_weights(model: ModelConfig) -> tuple[int, int]:
    """The weights of the built-in layers' matrices: outside the routed experts, and in them."""
    if model.provider or model.block or not model.family.built_of_our_parts:
        return 0, 0
    moe, attentions = model.moe, model.blocks + model.decoder_blocks * model.encoder_decoder
    attention = 0 if model.attention else 2 * (model.heads + model.key_heads) * model.head_width
    mixers = attentions * attention * model.hidden
    if mixers and (own := model.family.mixer_weights):
        mixers = sum(own(model.for_layer(index)) for index in range(model.layers))
    matrices = 0 if model.mlp else 2 + model.gated
    stacks = [model.layers, model.decoder_blocks] if model.encoder_decoder else [model.layers]
    routed = sum(i not in moe.dense_indices for n in stacks for i in range(n)) if moe.experts else 0
    expert = routed * matrices * model.expert_width
    mlps = (model.blocks - routed) * matrices * model.mlp_width + moe.shared_experts * expert
    embeddings = (model.vocab_size or 0) * (1 if model.tied else 2)
    return mixers + (mlps + embeddings) * model.hidden, moe.experts * expert * model.hidden
