"""Comparing inherited values with those that are "typed": set on the command line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.request import Request
from runner.config.rope import SCALING_KEYS

Values = Mapping[str, Any]  # by dotted key


def is_typed(request: Request, key: str) -> bool:
    """Choosing a group's option, as in `model=llama`, counts as typing `model.name`."""
    group, _, name = key.partition(".")
    return request.was_typed(key) or (name == "name" and group in request.typed)


def differences(request: Request, inherited: Values) -> dict[str, Any]:
    """The inherited values that differ from the request's.

    A typed `model.max_positions` is exempt if the model has no learned position embedding. So are
    the typed keys of RoPE's scaling, if `model.rope.scaling` is one: that stretches a context.
    """
    now = keys.values(request.config)
    found = {key: value for key, value in inherited.items() if value != now[key]}
    family = request.config.model.model_copy(update={"name": inherited.get("model.name")})
    if request.was_typed("model.max_positions") and not family.learns_positions:
        found.pop("model.max_positions", None)
    if request.was_typed("model.rope.scaling"):
        for key in filter(request.was_typed, SCALING_KEYS):
            found.pop(key, None)
    return found


def conflict(request: Request, key: str, value: object, source: str, fix: str) -> str:
    asked = keys.spell(key, keys.values(request.config)[key])
    return f"{asked}, but {source} has {keys.spell(key, value)}; {fix}"


def no_ema(folder: Path) -> str:
    return f"checkpoint.weights=ema, but {folder} has no EMA; use checkpoint.weights=model"


def two_sources(key: str) -> str:
    return f"model.pretrained and {key} both say where to start; set only one"
