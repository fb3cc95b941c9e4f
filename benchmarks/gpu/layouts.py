"""The part `layouts`: the speed of each kind of parallelism, on all GPUs."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.training import require_update, train
from benchmarks.gpu.workers import Result, Work
from benchmarks.gpu.workloads import Workload
from benchmarks.runs import WARM_UP
from runner import api
from runner.tracking.metrics import read_metrics

STEPS = WARM_UP + 5
FIGURES = ("tokens_per_s", "mfu", "peak_memory_mib", "communication_s", "step_s")


def layouts_of(ranks: int) -> list[str]:
    return [
        f"parallel.dp={ranks}",
        f"parallel.dp={ranks} ddp=local optim.zero=true",
        f"parallel.dp={ranks} ddp=fsdp",
        f"parallel.tp=2 parallel.dp={ranks // 2} parallel.sequence_parallel=true",
        f"parallel.pp=2 parallel.dp={ranks // 2}",
    ]


def measurements(
    workloads: Mapping[str, Workload], ranks: int, overrides: Sequence[str]
) -> dict[str, Work]:
    """Ranks that share a GPU also share its memory, so they get the smaller model."""
    shared = ranks > torch.cuda.device_count()
    name = list(workloads)[0 if shared else -1]
    workload = replace(workloads[name], batch=workloads[name].batch * ranks)
    return {
        " ".join([f"layout: {name},", layout, *overrides]): partial(
            _speed_of, workload, [*layout.split(), *overrides], shared
        )
        for layout in layouts_of(ranks)
    }


class MeasuredError(api.CommandError):
    pass


class EndUnsaved(api.Callback):
    """A run saves its last step, which for the Llama takes 15 GB. This ends it one step before."""

    def before_step(self, run: api.Run) -> None:
        if run.step == run.last_step - 1:
            run.model.data_parallel.wait_for_weights()  # no collective may outlast the run
            run.model.mesh.host.all_gather_object(None)  # rank 0 has written its last row
            raise MeasuredError


def _speed_of(workload: Workload, layout: Sequence[str], shared: bool, folder: Path) -> Result:
    ending = (f"train.steps={STEPS + 1}", f"callbacks={__name__}:{EndUnsaved.__name__}")
    with contextlib.suppress(MeasuredError):
        train(folder / "run", *workload.overrides(folder), *layout, *ending)
    rows = list(read_metrics(folder / "run"))
    for row in rows:
        require_update(row)
    timed, names = rows[WARM_UP:], [name for name in FIGURES if f"perf/{name}" in rows[-1]]
    return {
        "ok": len(rows) == STEPS,
        "communication": "through the host, on shared GPUs" if shared else "NCCL",
        **{name: statistics.median(row[f"perf/{name}"] for row in timed) for name in names},
    }
