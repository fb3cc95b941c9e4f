"""The `schedule.*` keys."""

from typing import Annotated, Literal

from pydantic import Field

from runner.config.section import (
    Count,
    Index,
    Legacy,
    Needs,
    NonNegative,
    Section,
    key,
)

DECAYS = Needs("a schedule that decays", lambda c: c.schedule.name != "constant")


class ScheduleConfig(Section):
    name: Literal["constant", "linear", "cosine", "wsd"] = key(
        "cosine", "constant, linear, cosine, or wsd: warm-up, stable, then a linear decay"
    )
    unit: Literal["tokens", "samples"] = key(
        "tokens",
        "What the schedule counts. With samples, a change of sequence length bends it",
        Legacy("samples"),
    )
    warmup_steps: Index = key(
        0, "The learning rate rises linearly, and reaches its peak in this step"
    )
    min_lr: NonNegative | None = key(
        None,
        "The learning rate at the end of the decay, and after it. By default a tenth of the peak",
        DECAYS,
    )
    horizon_steps: Count | None = key(
        None,
        "The step at which the decay ends. By default the length that the run was started with",
        DECAYS,
    )
    decay_share: Annotated[float, Field(gt=0, le=1)] = key(
        0.2,
        "The fraction of the horizon over which wsd decays",
        Needs("schedule.name=wsd", lambda c: c.schedule.name == "wsd"),
    )
