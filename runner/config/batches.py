"""The sizes of global batches and micro-batches, within one phase of a run."""

import math

from runner.config.schema import Config
from runner.config.training import TrainConfig

# About the fewest tokens at which matmuls run at full speed.
CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 1024, 8192


def batch_sizes(train: TrainConfig) -> range:
    """Every global batch size of the run, smallest first."""
    start, increment, _ = train.rampup or (train.global_batch, 1, 0)
    return range(start, train.global_batch + 1, increment)


def batch_size(train: TrainConfig, consumed: int) -> int:
    """The size of the global batch that follows `consumed` samples."""
    if train.rampup is None or consumed >= train.rampup[2]:
        return train.global_batch
    sizes = batch_sizes(train)
    return sizes[consumed * (len(sizes) - 1) // train.rampup[2]]


def micro_batch(config: Config) -> int:
    """`train.micro_batch`, or a modest size that divides every batch and keeps a pipeline fed."""
    if config.train.micro_batch is not None:
        return config.train.micro_batch
    per_rank = math.gcd(*batch_sizes(config.train)) // config.parallel.dp
    to_fill_pipeline = 1 if config.parallel.pp == 1 else 2 * config.parallel.pp
    tokens = micro_batch_tokens(config, config.parallel.tp)
    limit = min(
        tokens * config.parallel.cp // config.data.seq_len,
        config.train.global_batch // config.parallel.dp // to_fill_pipeline,
    )
    return max((size for size in range(1, limit + 1) if per_rank % size == 0), default=1)


def micro_batch_tokens(config: Config, tp: int) -> int:
    """`train.micro_batch_tokens`, which a job that trains on GPUs fills in, or a default."""
    on_cpu = CPU_MICRO_BATCH_TOKENS * tp  # each rank has only a part of the work
    default = GPU_MICRO_BATCH_TOKENS if config.device == "cuda" else on_cpu
    return config.train.micro_batch_tokens or default
