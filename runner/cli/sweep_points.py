"""Composing and validating all points of a sweep, and giving each its folder."""

import contextlib
import functools
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from runner.cli.arguments import escape_interpolations
from runner.cli.compose import COMPOSITION_ERRORS, HYDRA_ERRORS, as_typed, explain
from runner.cli.points import composed_values, with_launch_defaults
from runner.cli.run_dir import named_subdir, resolve_run_dir, set_run_dir, warn_if_outranked
from runner.cli.validation import unresolved, validate_composed
from runner.config import keys
from runner.config.task import Purpose
from runner.errors import InputError
from runner.progress import showing_progress
from runner.tasks import task_named, task_names
from runner.tracking.runs.points import Folders, RunPoint, label

log = logging.getLogger(__name__)

# `set_run_dir` overwrites these for each point.
FOLDER_KEYS = ("run_dir", "hydra.sweep.dir", "hydra.sweep.subdir")
SHOWN_POINTS = 3


class PointConfigs:
    """Composing a config takes Hydra hundreds of times as long as setting a value in one.

    So points that pick the same groups share one config, which is valid until the next `compose`.
    """

    def __init__(self, loader: ConfigLoader, whole: DictConfig) -> None:
        self.loader, self.whole = loader, whole
        self.parse = functools.cache(OverridesParser.create().parse_override)
        self.plain_keys = keys.NAMES - set(whole.hydra.runtime.choices)
        self.shared: dict[tuple[str, ...], tuple[DictConfig, dict[str, Any]]] = {}
        self.environment: dict[str, str] = {}
        HydraConfig.instance().cfg = whole  # type: ignore[assignment]
        # Both fail if they depend on a point. Resolving a `${now:}` here fixes it for all points.
        with contextlib.suppress(*HYDRA_ERRORS):
            warn_if_outranked(folder := resolve_run_dir(whole))
            whole.hydra.sweep.dir = escape_interpolations(str(folder))
        with contextlib.suppress(*HYDRA_ERRORS):
            self.environment = dict(whole.hydra.job.env_set)
        if (launcher := whole.hydra.runtime.choices["hydra/launcher"]) != "lockstep":
            log.warning("hydra/launcher=%s has no effect; use launcher=local or slurm", launcher)

    def compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """The point's config with its `hydra` node, which `${hydra:}` reads from here on."""
        parsed = [self.parse(override) for override in overrides]
        order_matters = any(o.is_delete() or isinstance(o.value(), dict) for o in parsed)
        values = {
            override.key_or_group: override.value()
            for override in parsed
            if self._sets_a_value(override) and not order_matters
        }
        rest = (str(o.input_line) for o in parsed if not (values and self._sets_a_value(o)))
        if (groups := (*values, *rest)) in self.shared:
            config, folders = self.shared[groups]
            for key, value in (folders | values).items():
                OmegaConf.update(config, key, value)
        else:
            config = self._load(overrides)
            written: Any = OmegaConf.to_container(config)
            if values and not re.search(r"\$\{[^}]*override", str(written)):  # as override_dirname
                flat = keys.flatten(written)
                self.shared[groups] = config, {key: flat[key] for key in FOLDER_KEYS}
        config.hydra.job.id = config.hydra.job.num = number
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        if dict(config.hydra.job.env_set) != self.environment:
            raise InputError("hydra.job.env_set must be the same for all points of a sweep")
        return config

    def _sets_a_value(self, override: Override) -> bool:
        key = override.key_or_group
        is_open = key.rpartition(".")[0] in keys.OPEN_KEYS
        return (is_open or key in self.plain_keys) and not override.is_add()

    def _load(self, overrides: Sequence[str]) -> DictConfig:
        try:
            return self.loader.load_sweep_config(self.whole, list(overrides))
        except COMPOSITION_ERRORS as error:
            raise InputError(explain(error)) from error


def sweep_points(
    configs: PointConfigs, batch: Sequence[Sequence[str]], first_number: int
) -> tuple[list[RunPoint | None], dict[str, list[str]]]:
    """Each point, or None where it is invalid, and the invalid ones' names by their problem."""
    parsed = map(configs.parse, as_typed(configs.whole.hydra.overrides.task))
    fixed = {item.key_or_group for item in parsed if not item.is_sweep_override()}
    folders = _PointFolders()
    points: list[RunPoint | None] = []
    illegal: dict[str, list[str]] = defaultdict(list)
    with showing_progress("validating point", len(batch)) as advance:
        for number, overrides in enumerate(batch, first_number):
            parts = (override.lstrip("+~").partition("=") for override in overrides)
            swept = {key: text for key, _, text in parts if key not in fixed and key != "run_dir"}
            try:
                points.append(_point(configs.compose(overrides, number), overrides, swept, folders))
            except (InputError, *HYDRA_ERRORS) as error:
                points.append(None)
                illegal[explain(error)].append(label(swept))
            advance(1)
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


class _PointFolders:
    """Chooses folders for the points of one command, which may have several `run_dir`s."""

    def __init__(self) -> None:
        self.existing = functools.cache(Folders)
        self.named: dict[Path, dict[str, Any]] = {}  # by `hydra.sweep.subdir`

    def choose(
        self, root: Path, task: str, asked: dict[str, Any], swept: dict[str, Any]
    ) -> tuple[Path, dict[str, Any]]:
        """The point's folder, and the keys that earlier sweeps over that folder swept."""
        existing = self.existing(root, task)
        folder = existing.find(asked, swept)
        if folder not in existing.known and (subdir := named_subdir()):
            folder = root / subdir
            other = spec.swept if (spec := existing.known.get(folder)) else swept
            if (other := self.named.setdefault(folder, other)) != swept:
                raise InputError(
                    f"hydra.sweep.subdir gives it {folder}, which is the folder of {label(other)}; "
                    "name every swept key in hydra.sweep.subdir, or leave it out"
                )
        return folder, spec.swept if (spec := existing.known.get(folder)) else {}


def _point(
    composed: DictConfig, overrides: Sequence[str], typed: dict[str, str], folders: _PointFolders
) -> RunPoint:
    written = unresolved(composed)
    asked, root, task = composed_values(written), resolve_run_dir(composed), str(composed.task)
    if task in task_names() and task_named(task).purpose is Purpose.INSPECT:  # the whole sweep
        return RunPoint(validate_composed(composed, written, overrides), asked, {})
    swept = {key: _as_written(asked, key, text) for key, text in typed.items()}
    folder, earlier = folders.choose(root, task, asked, swept)
    set_run_dir(composed, folder, root)
    request = validate_composed(composed, written, overrides)
    return with_launch_defaults(request, asked, earlier | swept)


def _as_written(asked: dict[str, Any], key: str, text: str) -> Any:
    """A swept value with its interpolations, which Hydra's `text` has in escaped form."""
    parent, _, name = key.rpartition(".")
    entries = asked.get(parent)
    if isinstance(entries, dict) and "${" in str(entries.get(name)):
        return entries[name]
    return asked.get(key, text)
