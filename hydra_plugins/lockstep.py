"""Hands the points of a sweep to Lockstep. Every Hydra program imports this, so it stays thin."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.errors import HydraException
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig

MAX_POINTS = 10_000


class PointLauncher(Launcher):
    """Hands all points of a batch at once to the `Sweep` that it gives its task function."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        from runner.cli.sweep import Sweep

        task_function.start_sweep(config)
        self.sweep = task_function.sweep = Sweep(hydra_context.config_loader, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        with env_override(self.sweep.configs.environment):
            losses = self.sweep.run_batch(job_overrides, initial_job_idx)
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, loss in zip(job_overrides, losses, strict=True)
        ]


class GridSweeper(Sweeper):
    """Like Hydra's basic sweeper, but it composes each point once and writes no files."""

    def __init__(self, params: Mapping[str, str] | None) -> None:
        self.params = [f"{key}={values}" for key, values in (params or {}).items()]

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.parser = OverridesParser.create(config_loader=hydra_context.config_loader)
        self.points = PointLauncher()
        self.points.setup(hydra_context=hydra_context, task_function=task_function, config=config)

    def sweep(self, arguments: list[str]) -> Any:
        overrides = self.parser.parse_overrides([*self.params, *arguments])
        # Counted lazily, as a range may be too long to list.
        sizes = {
            o.key_or_group: len(list(itertools.islice(o.sweep_iterator(), MAX_POINTS + 1)))
            if o.is_discrete_sweep()
            else 1
            for o in overrides
        }
        if math.prod(sizes.values()) > MAX_POINTS:
            swept = ", ".join(key for key, size in sizes.items() if size > 1)
            raise HydraException(
                f"the sweep over {swept} has more than {MAX_POINTS:,} points, which is the limit; "
                "split it into several commands"
            )
        [grid] = basic_sweeper.BasicSweeper.split_arguments(overrides, None)
        return self.points.launch(grid, 0)
