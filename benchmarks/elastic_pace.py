"""A callback for `benchmarks/elastic.py`, whose small model would finish before any event came."""

import os
import time

from runner import api


class Pace(api.Callback):
    """Once a start has taken its share of the steps, each further one lasts seconds."""

    def on_step(self, run: api.Run) -> None:
        starts = int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1
        if run.step >= starts * int(os.environ["STEPS_PER_START"]) and run.step < run.last_step:
            time.sleep(3)
