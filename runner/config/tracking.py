"""The `wandb.*` keys."""

from typing import Literal

from runner.config.section import Section


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "lockstep"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
