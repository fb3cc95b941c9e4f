"""Comparing inherited values with those that are "typed": set on the command line."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.request import Request
from runner.config.rope import SCALING_KEYS

log = logging.getLogger(__name__)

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
        _warn_of_original_positions(request, inherited)
    return found


def _warn_of_original_positions(request: Request, inherited: Values) -> None:
    """Weights that were trained without scaling may have any value of the key."""
    key, rope = "model.rope.original_positions", request.config.model.rope
    is_new = rope.factor != 1 and inherited["model.rope.factor"] == 1
    length = inherited["model.max_positions"]
    is_used = is_new and rope.scaling != "linear" and not request.was_typed(key)
    if is_used and inherited[key] != length:
        log.warning(
            "RoPE is stretched from %s, but the weights have model.max_positions=%s; try %s",
            keys.spell(key, inherited[key]),
            length,
            keys.spell(key, length),
        )


def conflict(request: Request, key: str, value: object, source: str, fix: str) -> str:
    asked = keys.spell(key, keys.values(request.config)[key])
    return f"{asked}, but {source} has {keys.spell(key, value)}; {fix}"


def no_ema(folder: Path) -> str:
    return f"checkpoint.weights=ema, but {folder} has no EMA; use checkpoint.weights=model"


def two_sources(key: str) -> str:
    return f"model.pretrained and {key} both say where to start; set only one"
