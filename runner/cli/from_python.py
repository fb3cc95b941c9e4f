"""`api.run` and `api.load`: the command line's overrides, given by a script or a notebook."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from runner.cli.arguments import quoted
from runner.cli.compose import RunSingle, run_hydra
from runner.cli.points import single_point
from runner.cli.run_local import run_single, warn_of_unused_keys
from runner.cli.sweep import Sweep, submit_single
from runner.config import keys
from runner.config.parallel import ParallelConfig
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError, amended, reporting_shortages
from runner.launch.rank_info import rank_info_from_environment
from runner.launch.ranks import is_rank_0
from runner.tasks import task_named, with_task
from runner.tracking.logs import set_up_console
from runner.tracking.metrics import read_metrics
from runner.tracking.runs.states import points_of
from runner.weights.selection import key_that_takes

AnyPath = str | os.PathLike[str]

WITHOUT_DATA = ("data.path=null", "data.weights=null", "objective.name=lm")


@dataclass(frozen=True)
class Result:
    """What `api.run` returns."""

    run_dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl
    points: list["Result"] = field(default_factory=list)  # of a sweep

    @classmethod
    def of(cls, run_dir: Path) -> "Result":
        return cls(run_dir, list(read_metrics(run_dir)))


def run_overrides(overrides: Sequence[str]) -> Result:
    results = []

    def run(composed: DictConfig, typed: list[str]) -> None:
        point = single_point(composed, typed)
        request, config = point.request, point.request.config
        _refuse_code_in_main(config)
        rows = None
        if config.is_submitted or config.launcher.dry_run:
            submit_single(point)
        elif measure := task_named(config.task).measure:
            warn_of_unused_keys(request)
            rows = [measure(request)]
        else:
            run_single(point)
        run_dir = Path(config.run_dir)
        results.append(Result.of(run_dir) if rows is None else Result(run_dir, rows))

    set_up_console(prints=is_rank_0())
    if (sweep := _run_hydra(_checked(overrides), run)) is not None and sweep.folder is not None:
        return Result(sweep.folder, [], [Result.of(point) for point in points_of(sweep.folder)])
    if not results:
        raise InputError(f"{list(overrides)} runs no task")
    return results[0]


def request_to_load(path: AnyPath | Sequence[AnyPath], overrides: Sequence[str]) -> Request:
    """A request for the weights at `path`, or for the average of a list of checkpoints."""
    if {"-m", "--multirun"} & set(overrides := _checked(overrides)):
        raise InputError("api.load loads one model, so it takes no -m")
    requests = []

    def validate(composed: DictConfig, typed: list[str]) -> None:
        """A stored `data.provider` isn't run, so it needn't be named again."""
        without = [] if composed.data.provider else ["data.provider=null"]
        requests.append(single_point(composed, [*typed, *without]).request)

    # It is validated as an evaluation without data, which any model with weights passes.
    _run_hydra(
        ["train.exact=false", *overrides, "task=eval", _naming_weights(path), *WITHOUT_DATA],
        validate,
    )
    if not requests:
        raise InputError(f"{overrides} loads no model")
    # The model is whole, whatever layout a preset has. Generation reads no data.
    request = requests[0].with_auto_dp(False).replace({"parallel": ParallelConfig().model_dump()})
    return replace(request, config=with_task(request.config, "generate"))


def _naming_weights(path: AnyPath | Sequence[AnyPath]) -> str:
    """The override for `path`: a Hugging Face folder or id, or else one or more checkpoints."""
    if not isinstance(path, str | os.PathLike):
        return f"checkpoint.load=[{','.join(quoted(os.fspath(one)) for one in path)}]"
    with amended(subject=f"api.load({os.fspath(path)!r})"):
        return f"{key_that_takes(os.fspath(path))}={quoted(os.fspath(path))}"


def _checked(overrides: Sequence[str]) -> list[str]:
    is_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not is_list or not all(isinstance(item, str) for item in overrides):
        raise InputError(
            f"overrides must be a list of strings, such as ['+exp=gpt_tp2_pp2', 'optim.lr=3e-4'], "
            f"and not {overrides!r}"
        )
    return list(overrides)


def _run_hydra(arguments: list[str], run: RunSingle) -> Sweep | None:
    """`run_hydra` for a caller that may itself use Hydra, and that must never exit."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with reporting_shortages():
            sweep: Sweep | None = run_hydra(arguments, run)
            return sweep
    except SystemExit as error:  # --help, and argparse's own errors
        raise InputError(f"{arguments} runs no task; see the message above") from error
    finally:
        GlobalHydra.instance().hydra = outer


def _refuse_code_in_main(config: Config) -> None:
    """Other processes could get at the calling script's code only by running that script."""
    if config.parallel.world_size == 1 and not (config.is_submitted or config.has_auto_dp):
        return
    if rank_info_from_environment() is not None:  # every rank is running the script already
        return
    for key, references in keys.naming_code(keys.values(config)).items():
        for reference in (r for r in references if r.startswith("__main__:")):
            raise InputError(
                f"{key}={reference} is defined in this script or notebook, which the processes of "
                "the ranks can't import; move it to a file of its own, and name it as file.py:name"
            )
