"""The `wandb.*` keys."""

import os
from typing import Annotated, Literal

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from runner.config.section import Positive, Section

Mode = Literal["auto", "online", "offline", "disabled"]

# What wandb itself takes for each of our modes.
ENVIRONMENT_MODES: dict[str, Mode] = {
    "": "auto",
    "online": "online",
    "run": "online",
    "shared": "online",
    "disabled": "disabled",
}


class WandbConfig(Section):
    mode: Mode = "auto"
    project: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    wait_s: Positive = 20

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
    def chosen_project(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT") or "lockstep"
