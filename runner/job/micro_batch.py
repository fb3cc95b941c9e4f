"""How many tokens a micro-batch should have on a GPU: enough to keep it busy, if those fit.

Launching a block's kernels takes the host the same time at any size, so a narrow model needs more
tokens than a wide one. The bytes here are rough, and so leave half of the spare memory unused.
`task=plan` traces the real layers instead.
"""

from runner.assembly import declared_tensors, flops_per_token
from runner.config.batches import GPU_MICRO_BATCH_TOKENS
from runner.config.schema import Config
from runner.distributed.placement import placement_of
from runner.kernels.precision import DTYPES
from runner.tools.plan.hardware import USABLE_MEMORY

# A block's forward and backward pass: 5 ms on an H100, several times what the host needs for it.
BLOCK_FLOPS = 2.5e12
MOST_TOKENS = 1 << 16


def gpu_micro_batch_tokens(config: Config, memory: int) -> int:
    """A power of two, for a rank that has `memory` bytes."""
    block_flops_per_token = flops_per_token(config) / config.model.blocks / config.parallel.tp
    wanted = min(max(BLOCK_FLOPS / block_flops_per_token, GPU_MICRO_BATCH_TOKENS), MOST_TOKENS)
    spare = USABLE_MEMORY * memory - _state_bytes(config)
    fitting = spare / 2 / _activation_bytes_per_token(config)
    return 1 << (max(1, int(min(wanted, fitting))).bit_length() - 1)


def _state_bytes(config: Config) -> float:
    """A rank's weights, gradients, optimizer state and EMA."""
    layout, ddp = config.parallel, config.ddp
    itemsize, is_fsdp = DTYPES[config.precision.name].itemsize, ddp.name == "fsdp"
    # For each weight: its copy in the compute dtype and its gradient; then the master weight,
    # Adam's two moments and the EMA, which ZeRO shards. FSDP shards all of them.
    for_passes, for_updates = itemsize + 4, 12 + 4 * (config.ema.decay is not None)
    shards = (is_fsdp and ddp.shard_size) or layout.replicas if is_fsdp or config.optim.zero else 1
    total = 0.0
    for tensor in declared_tensors(config).values():
        placement = placement_of(tensor)
        ep = layout.ep if placement.expert else 1
        own_shards = max(1, shards // ep)
        used, updated = (itemsize, 0) if placement.base else (for_passes, for_updates)
        if is_fsdp and not ddp.keep_gathered:
            used, updated = 0, used + updated
        total += tensor.numel() / ep * (used + updated / own_shards)
    return total / (layout.tp * layout.pp)


def _activation_bytes_per_token(config: Config) -> float:
    """Of all blocks, since the first of pp stages holds pp micro-batches at once."""
    model, moe, layout = config.model, config.model.moe, config.parallel
    experts = moe.top_k + moe.shared_experts if moe.experts else 0
    # The features that a block saves for backward, outside a tensor-parallel region and inside it.
    outside = (5 + 2 * experts) * model.hidden
    inside = 5 * model.heads * model.head_width
    inside += (4 if model.gated else 2) * max(model.mlp_width, experts * model.expert_width)
    if model.encoder_decoder:  # the bias of each score
        inside += 2 * model.heads * config.data.seq_len
    block = outside / (layout.tp if layout.sequence_parallel else 1) + inside / layout.tp
    kept = model.hidden if config.train.recompute is True else block
    working = 2 * block  # in the backward pass of one block
    return DTYPES[config.precision.name].itemsize * (model.blocks * kept + working)
