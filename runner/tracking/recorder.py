"""Everywhere that a step's metrics go."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from runner.config.schema import Config
from runner.tracking.metrics import MetricsFile
from runner.tracking.progress import ProgressDisplay
from runner.tracking.wandb_mirror import WandbMirror

log = logging.getLogger(__name__)


class Recorder(contextlib.ExitStack):
    """Rank 0 records. On the other ranks it does nothing."""

    def __init__(self, config: Config, rank: int, step: int, last: int) -> None:
        super().__init__()
        self.metrics: MetricsFile | None = None
        self.wandb: WandbMirror | None = None
        self.sinks: list[MetricsFile | WandbMirror | ProgressDisplay] = []
        if rank == 0:
            run_dir = Path(config.run_dir)
            self.metrics = MetricsFile(run_dir, step)
            self.wandb = WandbMirror(config, run_dir)  # follows the file, so it comes after it
            self.sinks = [self.metrics, self.wandb, ProgressDisplay(step, last)]
        for sink in self.sinks:
            self.callback(sink.close)

    def write(self, row: Mapping[str, float]) -> None:
        for sink in self.sinks:
            sink.write(row)

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Show generated (prompt, continuation) pairs, escaped: a young model says anything."""
        for prompt, continuation in samples:
            log.info("step %d  sample: %r", step, prompt + continuation)
        if samples and self.wandb is not None:
            self.wandb.write_samples(step, samples)

    def sync(self) -> None:
        if self.metrics is not None:
            self.metrics.sync()
