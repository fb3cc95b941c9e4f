"""Writing each step's metrics to `metrics.jsonl`, wandb, TensorBoard and the console."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from runner import progress
from runner.distributed.spans import span
from runner.tracking.metrics import MetricsFile
from runner.tracking.starts import StartRecord
from runner.tracking.wandb_mirror import WandbMirror
from runner.train.loop import Callback, Order, Run

log = logging.getLogger(__name__)


class Tracker(Protocol):
    def write(self, row: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class Recording(Callback):
    """Rank 0 records. On the other ranks it does nothing."""

    order = Order.RECORD

    def __init__(self, began: float) -> None:
        """`began` is the `time.monotonic()` at which the ranks were started."""
        self.began = began
        self.start: StartRecord | None = None
        self.metrics: MetricsFile | None = None
        self.wandb: WandbMirror | None = None
        self.trackers: list[Tracker] = []

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        if (mesh := run.model.mesh).rank == 0:
            run_dir = Path(run.config.run_dir)
            self.metrics = MetricsFile(run_dir, run.step)
            self.wandb = WandbMirror(run.config, run_dir)  # reads that file, so it comes after it
            self.trackers = [self.metrics, self.wandb, _Terminal(run.step, run.last_step)]
            if run.config.tensorboard.enabled:
                from runner.tracking.tensorboard_events import TensorboardEvents  # an extra

                self.trackers.append(TensorboardEvents(run_dir, run.step))
            self.start = StartRecord(run_dir, run.step, mesh.world.size, mesh.gpus, self.began)
        with contextlib.ExitStack() as stack:
            if self.start is not None:
                stack.callback(self.start.close)  # last, as the GPUs are held while wandb finishes
            for tracker in self.trackers:
                stack.callback(tracker.close)
            yield

    def on_step(self, run: Run) -> None:
        with span("logging", "logging"):
            if self.start is not None:
                run.row |= self.start.update()
            for tracker in self.trackers:
                tracker.write(run.row)

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Show generated (prompt, continuation) pairs, with control characters escaped."""
        for prompt, continuation in samples:
            log.info("step %d  sample: %r", step, prompt + continuation)
        if samples and self.wandb is not None:
            self.wandb.write_samples(step, samples)

    def sync(self) -> None:
        if self.metrics is not None:
            self.metrics.sync()


class _Terminal:
    """The progress bar, and a line for each skipped step and each evaluation.

    A terminal that has closed must not end the run before its checkpoint is saved.
    """

    def __init__(self, step: int, last: int) -> None:
        self.bar = progress.ProgressDisplay("step", last, done=step, always=True)

    def write(self, row: Mapping[str, float]) -> None:
        step = int(row["step"])
        loss = f"loss {row['train/loss']:.4f}" if "train/loss" in row else "no loss"
        for key in filter(row.__contains__, ("train/reward", "train/reward_accuracy")):
            loss += f"  {key.removeprefix('train/')} {row[key]:.3f}"
        with contextlib.suppress(OSError):
            self.bar.advance(1, f"{loss}  {row['perf/tokens_per_s']:,.0f} tokens/s")
            if not math.isfinite(row.get("train/grad_norm", 0)):  # the trainer reports spikes
                log.info("step %d skipped: its gradient is not finite", step)
            if scores := [key for key in row if key.startswith(("valid/", "test/", "eval/"))]:
                log.info("step %d  %s", step, "  ".join(f"{key} {row[key]:.4f}" for key in scores))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.bar.close()
