"""`profile.enabled`: a Chrome trace and a table of operators for each chosen rank."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from runner.config.tracking import ProfileConfig
from runner.distributed.mesh import Mesh
from runner.pipeline.model import Model
from runner.train.loop import Callback, Order, Run

log = logging.getLogger(__name__)

TOP_OPERATORS = 30
ALL_RANKS_UP_TO = 8


class Profiling(Callback):
    order = Order.LAST

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        with _profiler(run.config.profile, run.model, Path(run.config.run_dir)) as self._next_step:
            yield

    def on_step(self, run: Run) -> None:
        self._next_step()


@contextlib.contextmanager
def _profiler(config: ProfileConfig, model: Model, run_dir: Path) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    rank, cuda = model.mesh.rank, model.mesh.device.type == "cuda"
    if not config.enabled or not _is_profiled(config, model.mesh):
        yield lambda: None
        return
    with _module_ranges(model) if config.modules else contextlib.nullcontext():
        if config.nvtx and cuda:  # Nsight and PyTorch's profiler can't both trace a process
            with torch.autograd.profiler.emit_nvtx(record_shapes=config.shapes):
                yield lambda: None
            return
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(
                wait=config.wait, warmup=config.warmup, active=config.active, repeat=1
            ),
            on_trace_ready=functools.partial(
                _write, run_dir / "profile", rank, config.shapes, cuda
            ),
            record_shapes=config.shapes,
            profile_memory=config.memory,
            acc_events=True,
        ) as profiler:
            yield profiler.step


def _is_profiled(config: ProfileConfig, mesh: Mesh) -> bool:
    """By default, all ranks of a small run, and in a large one the first of each pipeline rank."""
    if config.ranks is not None:
        return mesh.rank in config.ranks
    return mesh.world.size <= ALL_RANKS_UP_TO or mesh.tp.rank == mesh.replicas.rank == 0


def _write(folder: Path, rank: int, by_shape: bool, cuda: bool, profiler: Any) -> None:
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"rank_{rank}.trace.json"))
    order = "self_device_time_total" if cuda else "self_cpu_time_total"
    table = profiler.key_averages(group_by_input_shape=by_shape).table(order, TOP_OPERATORS)
    (folder / f"rank_{rank}.operators.txt").write_text(table)
    log.info("wrote the profile to %s", folder)


@contextlib.contextmanager
def _module_ranges(model: Model) -> Iterator[None]:
    """A range around each module's forward pass."""
    entered: list[Any] = []

    def enter(name: str, *_: object) -> None:
        entered.append(torch.profiler.record_function(f"module/{name}").__enter__())

    def leave(*_: object) -> None:
        entered.pop().__exit__(None, None, None)

    with contextlib.ExitStack() as hooks:
        for layer_name, layer in model.layers().items():
            for name, module in layer.named_modules(prefix=layer_name):
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(enter, name))
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
