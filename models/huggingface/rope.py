"""RoPE's fields in a config.json, which `transformers` 4 and 5 spell differently."""

import json
import math

from runner.config.model import ModelConfig
from runner.config.rope import RopeConfig
from runner.models.huggingface.architecture import (
    FULL,
    SLIDING,
    Fields,
    Keys,
    MismatchError,
    section,
    unsupported,
)

# For each `rope_type`: its fields, and our keys for them.
SCALINGS = {
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_positions",
    },
    "yarn": {
        "factor": "factor",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "attention_factor": "attention_factor",
        "original_max_position_embeddings": "original_positions",
    },
}


def read_rope(fields: Fields, keys: Keys, *, scales_scores: bool = False) -> Keys:
    """Our `rope.*` keys. `keys` has what the top level says, and the nested settings outrank it.

    `scales_scores` says that the model's attention applies `mscale_all_dim`, as DeepSeek's does.
    """
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    original = "original_max_position_embeddings"
    rope = {original: keys["max_positions"], **section(fields, name)}
    rope[original] = fields.get(original, rope[original])
    found = {"theta": rope.get("rope_theta", keys["rope.theta"])}
    if rope[original] is not None:  # also without scaling, which a fine-tuning may turn on
        found["original_positions"] = rope[original]

    fraction = rope.get("partial_rotary_factor", keys.get("rope.fraction", 1))
    if "rope.fraction" in keys:
        found["fraction"] = fraction
    elif fraction != 1:
        raise unsupported(f"{name}.partial_rotary_factor", fraction, 1)

    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        if scales_scores and rope.get("mscale_all_dim"):
            found |= _read_yarn_with_mscale(name, kind, rope)
        else:
            found |= _read_scaling(name, kind, rope)
    return {f"rope.{key}": value for key, value in found.items()}


def read_rope_by_layer_type(fields: Fields, keys: Keys, *, may_scale_all: bool = False) -> Keys:
    """`transformers` 5 has settings for each type of layer, and `rope_scaling` is the full ones'.

    The sliding layers have no scaling or, with `may_scale_all`, the full ones' settings.
    """
    by_type = section(fields, "rope_parameters")
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    full = read_rope({name: section(by_type, FULL) | section(fields, "rope_scaling")}, keys)
    local = {"rope_theta": keys["rope.local_theta"]} | section(by_type, SLIDING)
    if (kind := local.get("rope_type", local.get("type", "default"))) == "default":
        return full | {"rope.local_theta": local["rope_theta"]}
    if not may_scale_all or read_rope({"rope_parameters": local}, keys) != full:
        raise unsupported(f"rope_parameters.{SLIDING}.rope_type", kind, "default")
    return full | {"rope.local_theta": None}


def _read_yarn_with_mscale(name: str, kind: object, rope: Fields) -> Keys:
    """We have no key for `mscale`, since all that it sets is the default of `attention_factor`."""
    if kind != "yarn":
        raise unsupported(f"{name}.mscale_all_dim", rope["mscale_all_dim"], 0)
    keys = _read_scaling(name, kind, rope | {"mscale_all_dim": 0})
    numbers = {field: rope.get(field) or 0 for field in ("factor", "mscale", "mscale_all_dim")}
    for field, value in numbers.items():
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise MismatchError(f"{name}.{field} is {json.dumps(value)}, not a number")
    factor, mscale, for_all = numbers.values()
    if mscale != 1 and factor > 1:
        gain = RopeConfig(scaling="yarn", factor=factor).yarn_gain
        keys.setdefault("attention_factor", gain(mscale) / gain(for_all) if mscale else gain(1))
    return keys | {"mscale_all_dim": for_all}


def _read_scaling(name: str, kind: object, rope: Fields) -> Keys:
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise unsupported(f"{name}.rope_type", kind, "default", *SCALINGS)
    given = {field: value for field, value in rope.items() if value is not None}
    optional = ("beta_fast", "beta_slow", "attention_factor")
    if missing := [field for field in SCALINGS[kind] if field not in (*given, *optional)]:
        raise MismatchError(f"{name} lacks {missing[0]}, which {kind} scaling needs")
    if kind == "yarn":
        constants = {"truncate": True, "mscale_all_dim": 0}
        if given["factor"] == 1:
            constants["attention_factor"] = 1
        for field, needed in constants.items():
            if given.get(field, needed) != needed:
                raise unsupported(f"{name}.{field}", given[field], needed)
    keys = {key: given[field] for field, key in SCALINGS[kind].items() if field in given}
    return keys | {"scaling": kind}


def context_length(model: ModelConfig) -> int | None:
    """YaRN is turned on by adding `rope_scaling` alone, without raising the config's length."""
    if model.rope.scaling != "yarn":
        return model.max_positions
    return max(model.max_positions or 0, int(model.rope.factor * model.rope.original_positions))


def write_scaling(rope: RopeConfig) -> Fields:
    """`rope_scaling`, which both versions read."""
    values = {field: getattr(rope, key) for field, key in SCALINGS[rope.scaling].items()}
    given = {field: value for field, value in values.items() if value is not None}
    if rope.scaling == "yarn" and rope.mscale_all_dim:
        given |= {"mscale": _mscale(rope), "mscale_all_dim": float(rope.mscale_all_dim)}
    return {"rope_scaling": None if rope.factor == 1 else {"rope_type": rope.scaling, **given}}


def write_rope_by_layer_type(rope: RopeConfig) -> Fields:
    """`rope_parameters`, in which version 5 finds the sliding layers' own settings."""

    def parameters(own: RopeConfig) -> Fields:
        scaling = write_scaling(own)["rope_scaling"] or {"rope_type": "default"}
        return {**scaling, "rope_theta": own.theta}

    types = {kind: rope.for_layer(0, windowed=kind == SLIDING) for kind in (FULL, SLIDING)}
    return {"rope_parameters": {kind: parameters(own) for kind, own in types.items()}}


def _mscale(rope: RopeConfig) -> float:
    """The `mscale` that gives `attention_factor`, which DeepSeek's own code doesn't read."""
    if rope.attention_factor is None or rope.factor <= 1:
        return 1.0
    total = rope.attention_factor * rope.yarn_gain(rope.mscale_all_dim)
    return round((total - 1) / (rope.yarn_gain(1) - 1), 12)
