"""Which layers have a sliding window: `layer_types` there, and `window_pattern` here."""

import json
from collections.abc import Callable

from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import Fields, Keys, MismatchError, unsupported

SLIDING, FULL = "sliding_attention", "full_attention"


def read_windows(
    fields: Fields, layers: int, window: object, slides: Callable[[int], bool]
) -> Keys:
    """Our keys for the windows. Without `layer_types`, `slides` says which layers have one."""
    types = fields.get("layer_types") or [SLIDING if slides(i) else FULL for i in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise MismatchError(f"layer_types is {json.dumps(types)}, not a list of {layers} layers")
    if others := [kind for kind in types if kind not in (SLIDING, FULL)]:
        raise unsupported("layer_types", others[0], SLIDING, FULL)
    if SLIDING not in types:
        return {"window": None}
    if window is None:
        raise MismatchError(f"layer_types has {SLIDING}, but sliding_window is null or turned off")
    letters = "".join("S" if kind == SLIDING else "F" for kind in types)
    repeats = (letters[:n] for n in range(1, layers + 1))
    pattern = next(part for part in repeats if (part * layers).startswith(letters))
    return {"window": window, "window_pattern": pattern}


def layer_types(model: ModelConfig) -> list[str]:
    return [FULL if model.for_layer(i).window is None else SLIDING for i in range(model.layers)]
