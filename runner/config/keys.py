"""Reading and changing a config by dotted keys such as `parallel.tp`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from runner.config.references import is_reference, references_in
from runner.config.schema import Config
from runner.config.section import CODE, Declaration, Scope, declarations, keys_with

DECLARED = {key.name: key for key in declarations(Config)}
NAMES = frozenset(DECLARED)
OPEN_KEYS = tuple(name for name, key in DECLARED.items() if key.is_open)


def in_scope(*scopes: Scope) -> list[str]:
    return [name for name, key in DECLARED.items() if key.scope in scopes]


def declaration_of(name: str) -> Declaration | None:
    """That of the key `name`, or of the key that `name` is inside."""
    return next((key for key in DECLARED.values() if f"{name}.".startswith(f"{key.name}.")), None)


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


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """`value` with `change` applied to each string in it, at any depth."""
    if isinstance(value, dict):
        return {name: map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def moved_code(config: Config, move: Callable[[str, str], str]) -> dict[str, Any]:
    """The keys that change if each reference to code becomes `move(key, reference)`."""
    old = values(config)

    def moved(key: str) -> Any:
        return map_texts(old[key], lambda text: move(key, text) if is_reference(text) else text)

    return {key: new for key in naming_code(old) if (new := moved(key)) != old[key]}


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
