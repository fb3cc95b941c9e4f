"""Validating all points of a sweep, and giving each its folder."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from runner.cli.compose import HYDRA_ERRORS, explain
from runner.cli.points import composed_values, with_launch_defaults
from runner.cli.validation import validate_composed
from runner.config.task import task_named, task_names
from runner.errors import InputError
from runner.runs.points import Folders, RunPoint, label

SHOWN_POINTS = 3

# A point's overrides, and the means to compose them.
SweepPoint = tuple[Sequence[str], Callable[[], DictConfig]]


def sweep_points(
    command_line: Sequence[str], sweep: Sequence[SweepPoint]
) -> tuple[list[RunPoint | None], dict[str, list[str]]]:
    """Each point, or None where it is invalid, and the invalid ones' names by their problem."""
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
    asked = composed_values(composed)
    if composed.task in task_names() and task_named(composed.task).inspects_runs:  # the whole sweep
        return RunPoint(validate_composed(composed, overrides), asked, {})
    swept = {key: asked.get(key, text) for key, text in typed.items()}
    sweep = Path(os.path.expanduser(str(composed.run_dir))), str(composed.task)  # noqa: PTH111
    if sweep not in folders:
        folders[sweep] = Folders(*sweep)
    folder = folders[sweep].find(asked, swept)
    composed.run_dir = str(folder).replace("${", "\\${")
    earlier = spec.swept if (spec := folders[sweep].known.get(folder)) else {}
    return with_launch_defaults(validate_composed(composed, overrides), asked, earlier | swept)
