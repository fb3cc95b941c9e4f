"""What the console shows of each training step."""

import logging
import math
from collections.abc import Mapping

from runner import progress

log = logging.getLogger(__name__)


class StepDisplay:
    """Advances the progress bar by one row of metrics, and logs skipped steps and evaluations."""

    def __init__(self, step: int, last: int) -> None:
        self.display = progress.ProgressDisplay("step", last, done=step, always=True)

    def write(self, row: Mapping[str, float]) -> None:
        step = int(row["step"])
        loss = f"loss {row['train/loss']:.4f}" if "train/loss" in row else "no loss"
        self.display.advance(1, f"{loss}  {row['perf/tokens_per_s']:,.0f} tokens/s")
        if not math.isfinite(row.get("train/grad_norm", 0)):  # the trainer reports spikes itself
            log.info("step %d skipped: its gradient is not finite", step)
        if scores := [key for key in row if key.startswith(("valid/", "test/", "eval/"))]:
            log.info("step %d  %s", step, "  ".join(f"{key} {row[key]:.4f}" for key in scores))

    def close(self) -> None:
        self.display.close()
