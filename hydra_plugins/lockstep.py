"""Hands the points of a sweep to Lockstep. Every Hydra program imports this, so it stays thin."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict


class PointLauncher(Launcher):
    """Hands all points of a batch at once to the `Sweep` that it gives its task function."""

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        from runner.cli.sweep import Sweep

        self.loader, self.config = hydra_context.config_loader, config
        self.sweep = task_function.sweep = Sweep()

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        points = [
            (overrides, functools.partial(self._compose, overrides, number))
            for number, overrides in enumerate(job_overrides, initial_job_idx)
        ]
        losses = self.sweep.run_batch(self.config, points)
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=loss)
            for overrides, loss in zip(job_overrides, losses, strict=True)
        ]

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        composed = self.loader.load_sweep_config(self.config, list(overrides))
        composed.hydra.job.id = composed.hydra.job.num = number
        HydraConfig.instance().set_config(composed)
        with open_dict(composed):
            del composed["hydra"]
        return composed


class GridSweeper(Sweeper):
    """Hydra's basic sweeper, less its composing each point twice and writing before any check."""

    def __init__(self, params: Mapping[str, str] | None) -> None:
        self.params = [f"{key}={values}" for key, values in (params or {}).items()]

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.parser = OverridesParser.create(config_loader=hydra_context.config_loader)
        self.points = PointLauncher()
        self.points.setup(hydra_context=hydra_context, task_function=task_function, config=config)

    def sweep(self, arguments: list[str]) -> Any:
        overrides = self.parser.parse_overrides([*self.params, *arguments])
        [grid] = basic_sweeper.BasicSweeper.split_arguments(overrides, None)
        return self.points.launch(grid, 0)
