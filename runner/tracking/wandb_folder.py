"""Our own files in a run's `wandb/` folder, which the rank and its courier share."""

import contextlib
import secrets
import shlex
from pathlib import Path

from runner.config.files import write_atomically


class WandbFolder:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "wandb"
        self.order = self.path / "courier.json"  # the arguments of `wandb.init`, and more
        self.log = self.path / "courier.log"
        self.samples = self.path / "samples.jsonl"
        self._id = self.path / "run_id"
        self._delivered = self.path / "delivered_step"

    def run_id(self) -> str:
        """The same at every restart, which is what makes them one wandb run."""
        with contextlib.suppress(FileNotFoundError):
            if saved := self._id.read_text().strip():
                return saved
        write_atomically(self._id, new := secrets.token_hex(6))
        return new

    def delivered(self) -> int:
        """The step up to which wandb is sure to have the record."""
        try:
            return int(self._delivered.read_text())
        except (FileNotFoundError, ValueError):
            return 0

    def mark_delivered(self, step: int) -> None:
        write_atomically(self._delivered, str(step))

    def offline_hint(self) -> str:
        folder = shlex.quote(str(self.path))
        return f"view with `wandb leet {folder}`, upload with `wandb sync {folder}/offline-run-*`"
