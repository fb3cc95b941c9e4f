"""Reading and changing a config by dotted keys such as `parallel.tp`."""

import json
from collections.abc import Mapping
from typing import Any

from runner.config.references import references_in
from runner.config.schema import Config
from runner.config.section import CODE, declarations, keys_with

NAMES = frozenset(key.name for key in declarations(Config))
OPEN_KEYS = tuple(key.name for key in declarations(Config) if key.is_open)


def key_and_entry(name: str) -> tuple[str, str]:
    """`vars.width` is the entry `width` of the key `vars`. Any other key has no entry."""
    key = next((key for key in OPEN_KEYS if name.startswith(f"{key}.")), name)
    return key, name[len(key) + 1 :]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of a nested config, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in OPEN_KEYS:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def values(config: Config) -> dict[str, Any]:
    """Every key of `config` with its value as JSON would hold it."""
    return flatten(json.loads(config.model_dump_json()))


def naming_code(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """The keys among `values` that name code, each with its `file.py:name` or `module:name`."""
    return {
        key: found for key in keys_with(CODE, Config) if (found := references_in(values.get(key)))
    }


def replace(config: Config, changes: Mapping[str, Any]) -> Config:
    """A validated copy of `config` with the dotted keys of `changes` set."""
    tree = config.model_dump()
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section[parent]
        section[name] = value
    changed = Config.model_validate(tree)
    changed._purpose = config._purpose
    return changed


def spell(key: str, value: object) -> str:
    """`key=value` as it would be typed."""
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"{key}={text}"
