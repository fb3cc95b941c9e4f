"""Upgrading a config that an earlier release stored, when it is read."""

from collections.abc import Mapping
from typing import Any

from runner.config import keys
from runner.config.declarations import declarations
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved values by dotted key, with those that their release implied."""
    defaults, implied = keys.values(Config()), dict[str, Any]()
    for key in declarations(Config):
        if key.legacy is not None:
            implied[key.name] = key.legacy.value
        elif key.scope is ARCHITECTURE:
            implied[key.name] = defaults[key.name]
    if "from_machine" not in saved:
        # Up to 0.2.0 nothing says whether the user chose these, so they are chosen anew.
        old_defaults = {"train.compile": False, "checkpoint.every_minutes": None}
        unchosen = [key for key, default in old_defaults.items() if saved.get(key) == default]
        implied["from_machine"] = ["device", *unchosen]
    if "data.packing" not in saved:  # 0.1.0 had none of these
        implied |= {"data.packing": "stream", "data.long_records": "truncate", "data.phases": []}
    return implied | dict(saved)
