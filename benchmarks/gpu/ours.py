"""Lockstep as an entrant: an ordinary run, which a callback pauses between its turns."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.training import require_update, train
from benchmarks.gpu.turns import turns
from benchmarks.gpu.workers import Result
from benchmarks.gpu.workloads import Workload
from runner import api

NEVER_REACHED = 1000  # steps. The worker is ended before, so no checkpoint is written


class TakeTurns(api.Callback):
    def on_start(self, run: api.Run) -> None:
        self._facts = {"micro_batch": run.trainer.micro_batch}
        self._turns = turns(self._facts, run.config.train.global_batch * run.config.data.seq_len)

    def before_step(self, run: api.Run) -> None:
        next(self._turns)

    def on_step(self, run: api.Run) -> None:
        require_update(row := run.metrics)
        if "perf/mfu" in row:  # the GPU's peak is known
            self._facts["tokens_per_s_at_peak"] = row["perf/tokens_per_s"] / row["perf/mfu"]


def take_turns(workload: Workload, overrides: Sequence[str], folder: Path) -> Result:
    pausing = (f"train.steps={NEVER_REACHED}", f"callbacks={__name__}:{TakeTurns.__name__}")
    train(folder / "run", *workload.overrides(folder), *pausing, *overrides)
    raise RuntimeError("the run ended before its last turn")
