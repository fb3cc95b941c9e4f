"""`profile.enabled`: a Chrome trace and a table of operators for each chosen rank."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from runner.config.tracking import ProfileConfig
from runner.distributed.mesh import Mesh
from runner.models.describe import named_modules
from runner.pipeline.model import Model
from runner.train.loop import Callback, Order, Run

log = logging.getLogger(__name__)

TOP_OPERATORS = 30
ALL_RANKS_UP_TO = 8


class Profiling(Callback):
    order = Order.LAST
    _profiler: torch.profiler.profile | None = None

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        config, mesh = run.config.profile, run.model.mesh
        with contextlib.ExitStack() as stack:
            if config.enabled and _is_profiled(config, mesh):
                if config.modules:
                    _add_module_ranges(run.model, stack)
                # Nsight and PyTorch's profiler can't both trace a process.
                if config.nvtx and mesh.device.type == "cuda":
                    nvtx = torch.autograd.profiler.emit_nvtx(record_shapes=config.shapes)
                    stack.enter_context(nvtx)
                else:
                    self._profiler = stack.enter_context(_profiler(run))
            yield

    def on_step(self, run: Run) -> None:
        if self._profiler is not None:
            self._profiler.step()


def _is_profiled(config: ProfileConfig, mesh: Mesh) -> bool:
    """By default, all ranks of a small run, and in a large one the first of each pipeline rank."""
    if config.ranks is not None:
        return mesh.rank in config.ranks
    return mesh.world.size <= ALL_RANKS_UP_TO or mesh.tp.rank == mesh.replicas.rank == 0


def _profiler(run: Run) -> torch.profiler.profile:
    config = run.config.profile
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(
            wait=config.wait, warmup=config.warmup, active=config.active, repeat=1
        ),
        on_trace_ready=functools.partial(_write, run),
        record_shapes=config.shapes,
        profile_memory=config.memory,
        acc_events=True,
    )


def _write(run: Run, profiler: Any) -> None:
    folder, mesh = Path(run.config.run_dir, "profile"), run.model.mesh
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"rank_{mesh.rank}.trace.json"))
    order = "self_device_time_total" if mesh.device.type == "cuda" else "self_cpu_time_total"
    averages = profiler.key_averages(group_by_input_shape=run.config.profile.shapes)
    (folder / f"rank_{mesh.rank}.operators.txt").write_text(averages.table(order, TOP_OPERATORS))
    log.info("wrote the profile to %s", folder)


def _add_module_ranges(model: Model, hooks: contextlib.ExitStack) -> None:
    """A range around each module's forward pass, until `hooks` is closed."""
    entered: list[Any] = []

    def enter(name: str, *_: object) -> None:
        entered.append(torch.profiler.record_function(f"module/{name}").__enter__())

    def leave(*_: object) -> None:
        entered.pop().__exit__(None, None, None)

    for name, module in named_modules(model.layers()):
        hooks.enter_context(module.register_forward_pre_hook(functools.partial(enter, name)))
        hooks.enter_context(module.register_forward_hook(leave, always_call=True))
