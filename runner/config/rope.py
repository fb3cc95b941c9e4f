"""The `model.rope.*` keys."""

from typing import Annotated, Literal

from pydantic import Field

from runner.config.section import Count, Needs, Positive, Section, key

SCALED = Needs("model.rope.factor other than 1", lambda c: c.model.rope.factor != 1)
LLAMA_3 = Needs("model.rope.scaling=llama3", lambda c: c.model.rope.scaling == "llama3")
YARN = Needs("model.rope.scaling=yarn", lambda c: c.model.rope.scaling == "yarn")
NOT_LINEAR = Needs("model.rope.scaling=llama3 or yarn", lambda c: c.model.rope.scaling != "linear")
WINDOWED = Needs("model.window", lambda c: c.model.window)


class RopeConfig(Section):
    theta: Positive = key(10000.0, "The base of the rotary frequencies")
    local_theta: Positive | None = key(
        None, "Another base for the layers with a window, which are then not scaled", WINDOWED
    )
    fraction: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "The fraction of each head's features that is rotated"
    )
    factor: Positive = key(
        1.0, "By how much the context is stretched; 1 is no scaling. Llama 3.1 has 8"
    )
    scaling: Literal["llama3", "linear", "yarn"] = key(
        "llama3", "How the context is stretched: llama3, linear or yarn", SCALED
    )
    original_positions: Count = key(8192, "The context length before scaling", NOT_LINEAR, SCALED)
    low_freq_factor: Positive = key(
        1.0,
        "Frequencies that rotate fewer times than this in the original context are fully scaled",
        LLAMA_3,
        SCALED,
    )
    high_freq_factor: Positive = key(
        4.0,
        "Frequencies that rotate more times than this in the original context are not scaled",
        LLAMA_3,
        SCALED,
    )
    beta_slow: Positive = key(1.0, "YaRN's counterpart of low_freq_factor", YARN, SCALED)
    beta_fast: Positive = key(32.0, "YaRN's counterpart of high_freq_factor", YARN, SCALED)
    attention_factor: Positive | None = key(
        None,
        "YaRN multiplies the rotated features by this. By default 1 + ln(factor) / 10",
        YARN,
        SCALED,
    )


# These say how the context is stretched, and so may be changed on trained weights.
SCALING_KEYS = tuple(
    f"model.rope.{name}"
    for name in RopeConfig.model_fields
    if name not in ("theta", "local_theta", "fraction")
)
