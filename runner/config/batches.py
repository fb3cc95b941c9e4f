"""The sizes of global batches and micro-batches, and each data-parallel rank's share of them.

A global batch is cut into whole micro-batches, which are the same at any dp. The ranks take them in
order, and if they don't come out even, the first ranks take one more. With 10 samples in
micro-batches of 2, at dp=3:

    sample        0 1   2 3   4 5   6 7   8 9
    dp rank       0           1           2
"""

import math
from typing import NamedTuple

from runner.config.nearest import divisors
from runner.config.schema import Config
from runner.config.training import TrainConfig

# About the fewest tokens at which matmuls run at full speed.
CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS = 1024, 8192
# A pass's fixed cost, such as reading the weights, as a share of a pass of `micro_batch_tokens`.
PASS_OVERHEAD = 1 / 16
# Under `train.exact` the default micro-batch leaves 12 in a step, or a multiple, if the batch can.
EXACT_DP_MULTIPLE = 12


class Cut(NamedTuple):
    """A global batch of `samples`, dealt out to `dp` ranks."""

    samples: int
    micro_batch: int
    dp: int

    @property
    def micro_batches(self) -> int:
        return self.samples // self.micro_batch

    @property
    def fullest(self) -> int:
        """The most micro-batches that a rank has."""
        return -(-self.micro_batches // self.dp)

    def share(self, rank: int) -> slice:
        """Where dp rank `rank`'s samples are in the batch."""
        each, more = divmod(self.micro_batches, self.dp)
        start, stop = (r * each + min(r, more) for r in (rank, rank + 1))
        return slice(start * self.micro_batch, stop * self.micro_batch)

    def is_short(self, rank: int) -> bool:
        """Whether dp rank `rank` has a micro-batch fewer than the fullest."""
        return 0 < self.micro_batches % self.dp <= rank


def batch_sizes(train: TrainConfig) -> range:
    """Every global batch size of one phase, smallest first."""
    start, increment, _ = train.rampup or (train.global_batch, 1, 0)
    return range(start, train.global_batch + 1, increment)


def batch_size(train: TrainConfig, consumed: int) -> int:
    """The size of the global batch that follows `consumed` samples."""
    if train.rampup is None or consumed >= train.rampup[2]:
        return train.global_batch
    sizes = batch_sizes(train)
    return sizes[consumed * (len(sizes) - 1) // train.rampup[2]]


def micro_batch(config: Config, dp: int | None = None) -> int:
    """One phase's `train.micro_batch`, or a modest size that divides every batch and keeps a
    pipeline fed. `dp` is by default the layout's."""
    train, parallel, dp = config.train, config.parallel, dp or config.parallel.dp
    if train.micro_batch is not None:
        return train.micro_batch
    to_fill_pipeline = 1 if parallel.pp == 1 else 2 * parallel.pp
    sample_tokens = config.data.seq_len * config.objective.sequences
    full_speed = micro_batch_tokens(config, parallel.tp) * parallel.cp / sample_tokens
    limit = max(1, min(full_speed, train.global_batch // dp // to_fill_pipeline))

    def cost(size: int) -> float:
        """Of the fullest rank's passes, in samples."""
        return Cut(train.global_batch, size, dp).fullest * (size + PASS_OVERHEAD * full_speed)

    return min((size for size in micro_batch_sizes(train, dp) if size <= limit), key=cost)


def micro_batch_sizes(train: TrainConfig, dp: int) -> list[int]:
    """Those worth choosing from: the sizes that give all ranks equal shares of every batch or, if
    there are none, those that leave no rank without a share."""
    sizes = [*batch_sizes(train), train.global_batch]  # a faulty ramp-up has none
    if (common := math.gcd(*sizes)) % dp == 0:
        return divisors(common // dp)
    return [size for size in divisors(common) if size == 1 or size * dp <= sizes[0]]


def exact_micro_batch(config: Config) -> int:
    """The default under `train.exact`, which is the same in all phases and on any layout."""
    batch = math.gcd(*_sizes_in_any_phase(config))
    longest = max([config.data.seq_len, *(phase.seq_len or 0 for phase in config.data.phases)])
    most = max(1, micro_batch_tokens(config, tp=1) // (longest * config.objective.sequences))
    return max(n for n in divisors(batch // math.gcd(batch, EXACT_DP_MULTIPLE)) if n <= most)


def largest_dp(config: Config) -> int:
    """The most replicas that each get a micro-batch in every step, of any phase or ramp-up.

    Under `train.exact` without a `train.micro_batch`, it depends on the device.
    """
    size = config.train.micro_batch or (exact_micro_batch(config) if config.train.exact else 1)
    return max(1, min(_sizes_in_any_phase(config)) // size)


def _sizes_in_any_phase(config: Config) -> list[int]:
    later = (phase.global_batch for phase in config.data.phases if phase.global_batch)
    return [*batch_sizes(config.train), config.train.global_batch, *later]


def micro_batch_tokens(config: Config, tp: int) -> int:
    """`train.micro_batch_tokens`, which a job that trains on GPUs fills in, or a default."""
    on_cpu = CPU_MICRO_BATCH_TOKENS * tp  # each rank has only a part of the work
    default = GPU_MICRO_BATCH_TOKENS if config.device == "cuda" else on_cpu
    return config.train.micro_batch_tokens or default
