"""Upper limits on sizes. They are far above any real run's, and catch typos."""

import operator
from collections.abc import Iterator

from runner.config.phase_rules import in_every_phase
from runner.config.schema import Config

LIMITS = {
    "model.layers": 2048,
    "model.decoder_layers": 2048,
    "model.hidden": 2**20,
    "model.ffn_hidden": 2**22,
    "model.heads": 2**14,
    "model.kv_heads": 2**14,
    "model.head_size": 2**16,
    "model.vocab_size": 2**24,
    "model.max_positions": 2**26,
    "model.moe.experts": 2**14,
    "data.seq_len": 2**26,
    "train.global_batch": 2**22,
    "parallel.tp": 2**14,
    "parallel.cp": 2**14,
    "parallel.pp": 2**12,
    "parallel.dp": 2**20,
    "parallel.ep": 2**14,
    "launcher.threads": 1024,
    "prepare.workers": 1024,
}


def limit_problems(config: Config) -> Iterator[str]:
    return in_every_phase(config, _above_limits)


def _above_limits(config: Config) -> Iterator[str]:
    for key, limit in LIMITS.items():
        if ((value := operator.attrgetter(key)(config)) or 0) > limit:
            yield f"{key}={value} is above the limit of {limit:,}"
