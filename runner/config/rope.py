"""The `model.rope.*` keys."""

import math
from typing import Annotated, Literal

from pydantic import Field

from runner.config.section import (
    DERIVED,
    INHERIT,
    AskedAndSaved,
    Count,
    Implies,
    Inherits,
    Needs,
    NonNegative,
    Positive,
    Section,
    Values,
    declarations,
    key,
)

SCALED = Needs("model.rope.factor other than 1", lambda c: c.model.rope.factor != 1)
LLAMA_3 = Needs("model.rope.scaling=llama3", lambda c: c.model.rope.scaling == "llama3")
YARN = Needs("model.rope.scaling=yarn", lambda c: c.model.rope.scaling == "yarn")
NOT_LINEAR = Needs("model.rope.scaling=llama3 or yarn", lambda c: c.model.rope.scaling != "linear")
WINDOWED = Needs("model.window", lambda c: c.model.window)
# Trained weights can be given a longer context, by a command that names the method.
STRETCHES = Inherits(INHERIT, lambda c: c.is_given("model.rope.scaling"))


def _stretched_from(both: AskedAndSaved, values: Values) -> Values:
    """A context that is stretched for the first time starts from the stored model's length."""
    name, saved = "model.rope.original_positions", both.saved
    is_first = saved.get("model.rope.factor") == 1 and values["model.rope.factor"] != 1
    return {name: saved["model.max_positions"]} if is_first and not both.is_given(name) else {}


class RopeConfig(Section):
    theta: Positive = key(10000.0, "The base of the rotary frequencies")
    local_theta: Positive | None = key(
        None, "Another base for the layers with a window, which are then not scaled", WINDOWED
    )
    fraction: Annotated[float, Field(gt=0, le=1)] = key(
        1.0, "The fraction of each head's features that is rotated"
    )
    interleaved: bool = key(
        False, "Rotate neighbouring features together, rather than those that are half a head apart"
    )
    pattern: Annotated[str, Field(pattern="^[RN]+$")] = key(
        "R",
        "A letter a layer, repeated: R has rotary positions, and N has none. SmolLM3 has RRRN",
    )
    factor: Positive = key(
        1.0, "By how much the context is stretched; 1 is no scaling. Llama 3.1 has 8", STRETCHES
    )
    scaling: Literal["llama3", "linear", "yarn"] = key(
        "llama3", "How the context is stretched: llama3, linear or yarn", SCALED, STRETCHES
    )
    original_positions: Count = key(
        8192,
        "The context length before scaling",
        NOT_LINEAR,
        SCALED,
        STRETCHES,
        Implies(_stretched_from),
    )
    low_freq_factor: Positive = key(
        1.0,
        "Frequencies that rotate fewer times than this in the original context are fully scaled",
        LLAMA_3,
        SCALED,
        STRETCHES,
    )
    high_freq_factor: Positive = key(
        4.0,
        "Frequencies that rotate more times than this in the original context are not scaled",
        LLAMA_3,
        SCALED,
        STRETCHES,
    )
    beta_slow: Positive = key(1.0, "YaRN's counterpart of low_freq_factor", YARN, SCALED, STRETCHES)
    beta_fast: Positive = key(
        32.0, "YaRN's counterpart of high_freq_factor", YARN, SCALED, STRETCHES
    )
    attention_factor: Positive | None = key(
        None,
        "YaRN multiplies the rotated features by this. By default it brings their total to "
        "1 + ln(factor) / 10",
        YARN,
        SCALED,
        DERIVED,
        STRETCHES,
    )
    mscale_all_dim: NonNegative = key(
        0.0,
        "YaRN also multiplies all features of queries and keys by 1 + this × ln(factor) / 10. "
        "DeepSeek-V3 has 1",
        YARN,
        SCALED,
        STRETCHES,
    )

    @property
    def rotates(self) -> bool:
        """Of one layer's keys: whether that layer has rotary positions."""
        return "R" in self.pattern

    def yarn_gain(self, mscale: float) -> float:
        """YaRN lengthens queries and keys, to keep attention as sharp over the longer context."""
        return 1 + mscale * max(0.0, math.log(self.factor)) / 10 if self.scaling == "yarn" else 1.0

    def for_layer(self, index: int, *, windowed: bool) -> "RopeConfig":
        """These keys as they apply to block number `index`."""
        changes: dict[str, object] = {"pattern": self.pattern[index % len(self.pattern)]}
        if windowed and self.local_theta is not None:
            changes |= {"theta": self.local_theta, "factor": 1.0}
        return self.model_copy(update=changes)


SCALING_KEYS = tuple(
    key.name for key in declarations(RopeConfig, "model.rope.") if STRETCHES in key.facts
)
