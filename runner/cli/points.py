"""From a composed config to a `RunPoint`: a validated request, with its launcher's defaults."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from runner.cli.run_dir import resolve_run_dir, set_run_dir, warn_if_outranked
from runner.cli.validation import naming_the_key, unresolved, validate_composed
from runner.config import keys
from runner.config.launcher import directive_problems
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError
from runner.launch.ranks import check_local_size
from runner.launch.slurm.sizes import size_problems
from runner.tracking.runs.points import RunPoint, defining_changes, label
from runner.tracking.runs.records import JobSpec
from runner.tracking.runs.states import points_of


def single_point(composed: DictConfig, overrides: Sequence[str]) -> RunPoint:
    """A single run. If its folder is a point of a sweep, it keeps that point's swept keys."""
    written = unresolved(composed)
    with naming_the_key():
        if isinstance(written.get("run_dir"), str):  # validation reports any other type
            warn_if_outranked(folder := resolve_run_dir(composed))
            set_run_dir(composed, folder)
    asked, request = composed_values(written), validate_composed(composed, written, overrides)
    check_is_no_sweep(request, Path(request.config.run_dir))
    point = RunPoint(request, asked, {})
    before = point.records.read(JobSpec) if point.records.is_training else None
    return with_launch_defaults(request, asked, before.swept if before else {})


def check_is_no_sweep(request: Request, folder: Path) -> None:
    """A bare `run_dir=SWEEP` has nothing to resume, and must not train the default model there."""
    is_bare = request.config.purpose is Purpose.TRAIN and not (
        request.inherited or request.describes_a_run
    )
    if is_bare and (points := [point for point in points_of(folder) if point != folder]):
        raise InputError(
            f"run_dir={folder} holds other runs; repeat a sweep's own command to resume it, or "
            f"name one run, as in run_dir={points[0]}"
        )


def composed_values(written: Mapping[str, Any]) -> dict[str, Any]:
    """The values by dotted key, as they come back from a JSON record, which has no infinity."""
    tree = json.dumps(written, default=str)
    return keys.flatten(json.loads(tree, parse_constant=str))


def with_launch_defaults(
    request: Request, asked: dict[str, Any], swept: dict[str, Any]
) -> RunPoint:
    """The point, with the defaults that apply in a sweep or on Slurm."""
    config, changes = request.config, dict[str, Any]()
    if swept:
        changes["wandb.group"] = config.wandb.group or Path(config.run_dir).absolute().parent.name
        changes["wandb.name"] = config.wandb.name or label(swept)
    if config.is_submitted:
        if problems := list(_slurm_problems(config)):
            raise InputError.listing(problems)
        if config.launcher.needs_gpus and config.device == "auto":
            changes["device"] = "cuda"  # so that the job never falls back on its CPUs
            changes["from_machine"] = [*config.from_machine, "device"]
        if config.purpose.loads_weights and (
            problems := list(size_problems(request.replace(changes)))
        ):
            raise InputError.listing(problems)
    elif config.purpose.loads_weights and not config.launcher.dry_run:
        check_local_size(config)
    request = replace(request.replace(changes), unread_vars=_unread_vars(config, asked))
    point = RunPoint(request, asked, swept)
    if request.inherited and (before := point.records.read(JobSpec)):
        # A sweep knows its points by what they asked for, and a resume asks for the same again.
        kept = {key: value for key, value in before.asked.items() if key in request.inherited}
        return replace(point, asked=asked | kept, left_out=defining_changes(asked, kept))
    return point


def _unread_vars(config: Config, asked: Mapping[str, Any]) -> frozenset[str]:
    """Most are typos, as `vars` takes any name. But a user's own code may read any of them."""
    if keys.naming_code(asked):
        return frozenset()
    written = " ".join(text for text in map(str, asked.values()) if "${" in text)
    names = (f"vars.{name}" for name in config.vars)
    return frozenset(name for name in names if not re.search(rf"{re.escape(name)}\b", written))


def _slurm_problems(config: Config) -> Iterator[str]:
    yield from config.launcher.problems()
    yield from directive_problems("run_dir", str(Path(config.run_dir).absolute()))
    wants_gpus = (
        config.launcher.needs_gpus
        and config.device != "cpu"
        and config.purpose is not Purpose.TOKENIZE
    )
    if wants_gpus and not config.launcher.asks_for_gpus:
        yield (
            "this experiment is meant for GPUs (launcher.needs_gpus), but the job asks for none; "
            "set launcher.gpus_per_node to the number that a node has, such as 8. Where a "
            "partition gives GPUs unasked, set launcher.needs_gpus=false"
        )
