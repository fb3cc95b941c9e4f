"""Upgrading a config that an earlier release stored, when it is read."""

from collections.abc import Mapping
from typing import Any

from runner.config import keys
from runner.config.declarations import declarations
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE

# The defaults that releases up to 0.2.0 recorded, where today's differ.
EARLIER_DEFAULTS = {
    "train.compile": False,
    "checkpoint.every_minutes": None,
    "generate.max_tokens": 64,
    "generate.temperature": 1.0,
    "generate.top_k": 0,
    "generate.top_p": 1.0,
    "serve.max_tokens": 1024,
}


def earlier_defaults(saved: Mapping[str, Any]) -> list[str]:
    """The keys that a release recorded with a default that has changed since."""
    if "from_machine" in saved:
        return []
    return [key for key, default in EARLIER_DEFAULTS.items() if saved.get(key) == default]


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved values by dotted key, with those that their release implied."""
    defaults, implied = keys.values(Config()), dict[str, Any]()
    for key in declarations(Config):
        if key.legacy is not None:
            implied[key.name] = key.legacy.value
        elif key.scope is ARCHITECTURE:
            implied[key.name] = defaults[key.name]
    # Up to 0.2.0 nothing says whether the user chose these, so they are chosen anew.
    implied["from_machine"] = ["device", *earlier_defaults(saved)]
    if "data.packing" not in saved:  # 0.1.0 had none of these
        implied |= {"data.packing": "stream", "data.long_records": "truncate", "data.phases": []}
    return implied | dict(saved)
