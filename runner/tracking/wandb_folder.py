"""Our own files in a run's `wandb/` folder, which the rank and its courier share."""

import secrets
import shlex
from pathlib import Path

from runner.files import write_atomically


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
        if not self.saved_id():
            write_atomically(self._id, secrets.token_hex(6))
        return self.saved_id()

    def saved_id(self) -> str:
        return self._id.read_text().strip() if self._id.exists() else ""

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
