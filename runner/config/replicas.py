"""The values that `parallel.dp=auto` may take.

`parallel.dp` is always a number. A config in which it is `auto` lists it in `from_machine`, and has
the smallest legal value until a job starts (`job/ranks_at_hand.py`), so all checks apply as ever.
"""

import math

from runner.config import keys
from runner.config.batches import largest_dp
from runner.config.parallel import DP
from runner.config.schema import Config


def dp_unit(config: Config) -> int:
    """Each legal dp is a multiple of this, for the sake of `parallel.ep` and `ddp.shard_size`."""
    shards = (config.ddp.name == "fsdp" and config.ddp.shard_size) or 1
    return math.lcm(config.parallel.ep, shards // math.gcd(shards, config.parallel.cp))


def legal_dps(config: Config, ranks: int) -> range:
    """Those that take at most `ranks` ranks, and leave no replica without a micro-batch."""
    most, unit = ranks // config.parallel.replica_size, dp_unit(config)
    if config.purpose.reads_data:
        most = min(most, largest_dp(config))
    return range(unit, most + 1, unit)


def with_dp(config: Config, dp: int) -> Config:
    return keys.replace(config, {DP: dp})
