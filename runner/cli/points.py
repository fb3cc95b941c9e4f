"""From what Hydra composed to points: validated, named, and each in its folder."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.cli.validation import validate_composed
from runner.config import keys
from runner.config.launcher import directive_problems
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError
from runner.runs.points import Folders, RunPoint, label
from runner.runs.records import JobSpec

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
ABOUT_THE_SWEEP = ("status", "report", "dashboard")  # these take its folder, and not a point's
NEVER_SUBMITTED = (*ABOUT_THE_SWEEP, "samples", "plan")
SLURM_SAVE_MINUTES = 30
SHOWN_POINTS = 3

# A point's overrides, and the means to compose them.
SweepPoint = tuple[Sequence[str], Callable[[], DictConfig]]


def is_submitted(config: Config) -> bool:
    return config.launcher.name == "slurm" and config.task not in NEVER_SUBMITTED


def single_point(composed: DictConfig, overrides: Sequence[str]) -> RunPoint:
    """It may be a point of a sweep that goes on alone."""
    asked, request = _asked(composed), validate_composed(composed, overrides)
    point = RunPoint(request, asked, {})
    before = point.records.read(JobSpec) if request.config.task == "train" else None
    return _settled(request, asked, before.swept if before else {})


def sweep_points(
    command_line: Sequence[str], sweep: Sequence[SweepPoint]
) -> tuple[list[RunPoint | None], dict[str, list[str]]]:
    """A point for each corner or None for an illegal one, and the illegal ones by their problem."""
    parsed = OverridesParser.create().parse_overrides(list(command_line))
    fixed = {item.key_or_group for item in parsed if not item.is_sweep_override()}
    folders: dict[tuple[Path, str], Folders] = {}
    points: list[RunPoint | None] = []
    illegal: dict[str, list[str]] = defaultdict(list)
    for overrides, compose in sweep:
        swept = dict(_swept(overrides, fixed))
        try:
            points.append(_point(compose(), overrides, swept, folders))
        except (InputError, *HYDRA_ERRORS) as error:
            points.append(None)
            illegal[explain(error)].append(label(swept))
    return points, illegal


def refusal(illegal: dict[str, list[str]], legal: int) -> InputError:
    if not legal and len(illegal) == 1:
        return InputError(next(iter(illegal)))
    count = sum(map(len, illegal.values()))
    lines = [f"{count} of {count + legal} points can't run, so none was started:"]
    for problem, names in illegal.items():
        more = f"; and {len(names) - SHOWN_POINTS} more" if names[SHOWN_POINTS:] else ""
        lines += [f"{'; '.join(names[:SHOWN_POINTS])}{more}:", f"  {problem}"]
    if legal:
        lines.append("launcher.skip_invalid=true drops them, and runs the rest")
    return InputError("\n".join(lines))


def explain(error: Exception) -> str:
    """Hydra's message and its cause, less the search path and the details of nodes."""
    if isinstance(error, InputError):
        return str(error)
    parts = (str(part).split("Config search path:")[0] for part in (error, error.__cause__) if part)
    lines = (line for part in parts for line in part.splitlines() if line.strip())
    details = ("object_type=", "reference_type=")
    return "\n".join(dict.fromkeys(line for line in lines if not line.strip().startswith(details)))


def _swept(overrides: Sequence[str], fixed: Collection[str]) -> Iterator[tuple[str, str]]:
    for override in overrides:
        key, _, text = override.lstrip("+~").partition("=")
        if key not in fixed and key != "run_dir":
            yield key, text


def _point(
    composed: DictConfig,
    overrides: Sequence[str],
    typed: dict[str, str],
    folders: dict[tuple[Path, str], Folders],
) -> RunPoint:
    asked = _asked(composed)
    if composed.task in ABOUT_THE_SWEEP:
        return RunPoint(validate_composed(composed, overrides), asked, {})
    swept = {key: asked.get(key, text) for key, text in typed.items()}
    sweep = Path(os.path.expanduser(str(composed.run_dir))), str(composed.task)  # noqa: PTH111
    if sweep not in folders:
        folders[sweep] = Folders(*sweep)
    folder = folders[sweep].find(asked, swept)
    composed.run_dir = str(folder).replace("${", "\\${")
    earlier = spec.swept if (spec := folders[sweep].known.get(folder)) else {}
    return _settled(validate_composed(composed, overrides), asked, earlier | swept)


def _asked(composed: DictConfig) -> dict[str, Any]:
    """As it comes back from JSON, which has no infinity."""
    tree = json.dumps(OmegaConf.to_container(composed), default=str)
    return keys.flatten(json.loads(tree, parse_constant=str))


def _settled(request: Request, asked: dict[str, Any], swept: dict[str, Any]) -> RunPoint:
    """With the defaults that come of being in a sweep, or on Slurm."""
    config, changes = request.config, dict[str, Any]()
    if swept:
        changes["wandb.group"] = config.wandb.group or Path(config.run_dir).absolute().parent.name
        changes["wandb.name"] = config.wandb.name or label(swept)
    if is_submitted(config):
        if problems := list(_slurm_problems(config)):
            raise InputError.listing(problems)
        if config.launcher.needs_gpus and config.device == "auto":
            changes["device"] = "cuda"  # so that the job never falls back on its CPUs
        if not config.checkpoint.every_minutes and "checkpoint.every_minutes" not in request.typed:
            changes["checkpoint.every_minutes"] = SLURM_SAVE_MINUTES
    return RunPoint(request.replace(changes) if changes else request, asked, swept)


def _slurm_problems(config: Config) -> Iterator[str]:
    yield from config.launcher.problems()
    yield from directive_problems("run_dir", str(Path(config.run_dir).absolute()))
    wants_gpus = config.launcher.needs_gpus and config.device != "cpu" and config.task != "prepare"
    if wants_gpus and not config.launcher.asks_for_gpus:
        yield (
            "this experiment is meant for GPUs (launcher.needs_gpus), but the job asks for none; "
            "set launcher.gpus_per_node to the number that a node has, such as 8. Where a "
            "partition gives GPUs unasked, set launcher.needs_gpus=false"
        )
    if config.task == "generate" and config.generate.mode == "interactive":
        yield "generate.mode=interactive needs a terminal; use launcher=local under `srun --pty`"
