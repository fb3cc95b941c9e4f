"""Mirroring the metrics to one wandb run."""

import logging
import os
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.files import write_atomically
from runner.config.schema import Config

log = logging.getLogger(__name__)


class WandbMirror:
    """Every restart joins the same run. Nothing that goes wrong here stops training."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        self.run: Any = None
        mode = (
            os.environ.get("WANDB_MODE", "auto")
            if config.wandb.mode == "auto"
            else config.wandb.mode
        )
        if mode == "disabled":
            return
        try:
            self._start(config, run_dir, mode)
        except Exception as error:
            log.warning("wandb didn't start, so metrics go to metrics.jsonl alone: %s", error)

    def write(self, row: Mapping[str, float]) -> None:
        if self.run is not None:
            self.run.log(dict(row))

    def close(self) -> None:
        if self.run is not None:
            self.run.finish()

    def _start(self, config: Config, run_dir: Path, mode: str) -> None:
        import wandb

        settings = wandb.Settings(silent=True, console="off")
        if mode == "auto":
            wandb.setup(settings)
            mode = "online" if wandb.login(prompt=False) else "offline"
        self.run = wandb.init(
            id=_run_id(run_dir),
            resume="allow" if mode == "online" else None,
            mode="online" if mode == "online" else "offline",
            dir=run_dir,
            project=config.wandb.project,
            entity=config.wandb.entity,
            group=config.wandb.group,
            name=config.wandb.name or run_dir.name,
            config=config.model_dump(mode="json"),
            settings=settings,
        )
        # Our own step is the axis: wandb drops rows whose `step=` repeats after a resume.
        self.run.define_metric("*", step_metric="step")
        folder = shlex.quote(str(run_dir / "wandb"))
        if mode == "online":
            log.info("wandb: %s", self.run.url)
        else:
            log.info(
                "wandb is offline: view with `wandb leet %s`, "
                "upload with `wandb sync %s/offline-*`",
                folder,
                folder,
            )


def _run_id(run_dir: Path) -> str:
    path = run_dir / "wandb" / "run_id"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, secrets.token_hex(6))
    return path.read_text().strip()
