"""The `wandb.*`, `tensorboard.*` and `profile.*` keys."""

import importlib.util
import os
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from runner.config.section import Count, Index, Needs, Positive, Section, key
from runner.config.task import needs_task
from runner.config.training import ON_GPUS, TRAINS

Mode = Literal["auto", "online", "offline", "disabled"]

# The mode for each value of WANDB_MODE. Any other value means offline.
ENVIRONMENT_MODES: dict[str, Mode] = {
    "": "auto",
    "online": "online",
    "run": "online",
    "shared": "online",
    "disabled": "disabled",
}
# These ask for uploads. Credentials in ~/.netrc don't, as any other project may have left them.
ONLINE_VARIABLES = tuple(
    f"WANDB_{name}" for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "PROJECT", "ENTITY", "SWEEP_ID")
)

REPORTS = needs_task("train", "dashboard")
PROFILES = Needs("profile.enabled=true", lambda c: c.profile.enabled)


class WandbConfig(Section):
    mode: Mode = key(
        "auto",
        "online, offline, disabled, or auto: as WANDB_MODE says, or else as in the run's last "
        "launch. A new run is offline, unless wandb.project, wandb.entity or a variable such as "
        "WANDB_API_KEY is set",
    )
    project: Annotated[str, Field(min_length=1, max_length=128)] | None = key(
        None, "The wandb project. By default WANDB_PROJECT, or else lockstep", REPORTS
    )
    entity: str | None = key(
        None, "The wandb team or user. By default WANDB_ENTITY, or else your default", REPORTS
    )
    group: str | None = key(
        None,
        "The wandb group. By default a sweep's folder's name, or WANDB_RUN_GROUP",
        REPORTS,
    )
    name: str | None = key(
        None,
        "The wandb run's name. By default the swept values, WANDB_NAME or the folder's name",
        TRAINS,
    )
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = key(
        [], "The wandb run's tags", TRAINS
    )
    wait_s: Positive = key(20.0, "How long the end of a launch waits for wandb", TRAINS)

    @field_validator("project")
    @classmethod
    def _fits_in_a_url(cls, project: str | None) -> str | None:
        if project and set(project) & set("/\\#?%:"):
            raise PydanticCustomError("project", "wandb allows none of / \\ # ? % : in it")
        return project

    @property
    def chosen_mode(self) -> Mode:
        """`mode`, which leaves the choice to WANDB_MODE while it is `auto`."""
        if self.mode != "auto":
            return self.mode
        return ENVIRONMENT_MODES.get(os.environ.get("WANDB_MODE", "").strip().lower(), "offline")

    @property
    def asks_for_uploads(self) -> bool:
        """Whether the user has said where runs go, or has given this command credentials."""
        return any([self.project, self.entity, *map(os.environ.get, ONLINE_VARIABLES)])

    @property
    def chosen_project(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT") or "lockstep"


class TensorboardConfig(Section):
    enabled: bool = key(
        False, "Write the metrics to tensorboard/ in run_dir too. Needs that extra", TRAINS
    )

    def problems(self) -> Iterator[str]:
        if self.enabled and importlib.util.find_spec("tensorboard") is None:
            yield "tensorboard.enabled needs an extra: pip install 'lockstep-runner[tensorboard]'"


class ProfileConfig(Section):
    enabled: bool = key(False, "Write a trace and a table of operators for a few steps", TRAINS)
    ranks: list[Index] | None = key(
        None,
        "The ranks to trace. By default all of up to 8, and otherwise one for each pipeline rank",
        PROFILES,
    )
    wait: Index = key(1, "Steps to skip first", PROFILES)
    warmup: Count = key(1, "Steps to warm the profiler up with", PROFILES)
    active: Count = key(3, "Steps to record", PROFILES)
    modules: bool = key(False, "Add a range for each module's forward pass", PROFILES)
    shapes: bool = key(False, "Record the operators' shapes", PROFILES)
    memory: bool = key(False, "Record allocations", PROFILES)
    nvtx: bool = key(
        False, "Emit NVTX ranges for Nsight instead of writing a trace", ON_GPUS, PROFILES
    )
    peak_tflops: Positive | None = key(
        None, "One device's peak TFLOP/s, for perf/mfu. Known for common GPUs in half precision"
    )
