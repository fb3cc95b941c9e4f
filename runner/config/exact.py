"""What `train.exact` adds to a run's definition, and the settings that it can't make exact."""

import math
from collections.abc import Iterator

from runner.config.batches import exact_micro_batch, largest_dp
from runner.config.nearest import divisors, nearest_divisors
from runner.config.schema import Config
from runner.errors import InputError

LARGEST_DEFAULT_TP = 8


def exact_slices(config: Config) -> int | None:
    """How many slices each tensor-parallel region is computed in, or None without `train.exact`."""
    if not config.train.exact:
        return None
    default = math.gcd(LARGEST_DEFAULT_TP, config.model.family.head_groups(config.model))
    return config.train.exact_max_tp or default


def exact_defaults(config: Config) -> dict[str, int | None]:
    """The values to record, so that a resume on any layout has them. The device must be known."""
    if not config.train.exact:
        return {}
    micro_batch = config.train.micro_batch or _default_micro_batch(config)
    return {"train.exact_max_tp": exact_slices(config), "train.micro_batch": micro_batch}


def _default_micro_batch(config: Config) -> int:
    size, dp = exact_micro_batch(config), config.parallel.dp
    if dp > (most := largest_dp(config)):
        smaller = max(n for n in divisors(size) if n == 1 or most * size // n >= dp)
        raise InputError(
            f"under train.exact the micro-batch is {size} on any layout, and a step's {most} "
            f"micro-batches are too few for parallel.dp={dp}; try train.micro_batch={smaller}, or "
            f"parallel.dp={most}"
        )
    return size


def exact_problems(config: Config) -> Iterator[str]:
    if (slices := exact_slices(config)) is None:
        return
    parallel, heads = config.parallel, config.model.family.head_groups(config.model)
    if heads % slices:
        yield (
            f"train.exact_max_tp={slices} must divide the model's {heads} key-value heads; try "
            f"{nearest_divisors('train.exact_max_tp', slices, heads)}"
        )
    elif slices % parallel.tp:
        fix = nearest_divisors("parallel.tp", parallel.tp, slices)
        if heads % parallel.tp == 0:
            fix += f", or start a new run with train.exact_max_tp={math.lcm(slices, parallel.tp)}"
        yield f"parallel.tp={parallel.tp} must divide train.exact_max_tp={slices}; try {fix}"
    for is_set, setting, reason in (
        (
            parallel.cp > 1,
            f"parallel.cp={parallel.cp}",
            "each matmul and each gradient would cover other tokens at each cp size",
        ),
        (
            config.ddp.name == "local" and config.ddp.reduce_dtype != "fp32",
            f"ddp.reduce_dtype={config.ddp.reduce_dtype}",
            "gradients are reduced as 64-bit integers",
        ),
    ):
        if is_set:
            yield f"train.exact doesn't work with {setting}: {reason}. Leave one of the two out"
