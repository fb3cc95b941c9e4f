"""RoPE's fields in a config.json, which `transformers` 4 and 5 spell differently."""

from runner.config.model import ModelConfig
from runner.config.rope import RopeConfig
from runner.models.huggingface.architecture import Fields, Keys, MismatchError, section, unsupported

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


def read_rope(fields: Fields, keys: Keys) -> Keys:
    """Our `rope.*` keys. `keys` has what the top level says, and the nested settings outrank it."""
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
        found |= _read_scaling(name, kind, rope)
    return {f"rope.{key}": value for key, value in found.items()}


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
    return {"rope_scaling": None if rope.factor == 1 else {"rope_type": rope.scaling, **given}}
