"""Running Hydra on a command line.

`run_hydra` quotes the overrides (`arguments.py`), registers the schema, and calls `hydra.main`. For
a single run Hydra calls back with the composed config, which `points.py` turns into a request.
Under `-m` it calls our launcher in `hydra_plugins/` instead, which leads to `sweep.py`.
"""

import argparse
import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException

from runner.cli import calc, help, run_dir
from runner.cli.arguments import escape_interpolations, rewrite_overrides
from runner.cli.config_files import BUILT_IN, check_config_dir, finding_package_lines
from runner.cli.validation import CONFIG_DIR
from runner.config.family import family_named, family_names
from runner.config.request import not_a_key
from runner.config.schema import Config
from runner.errors import InputError

log = logging.getLogger(__name__)

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
# Hydra raises these too, for flags that don't go together and for files that it can't read.
COMPOSITION_ERRORS = (*HYDRA_ERRORS, ValueError, OSError)
RunSingle = Callable[[DictConfig, list[str]], None]  # takes a config and its overrides


def run_hydra(arguments: Sequence[str], run: RunSingle) -> Any:
    """Call `run` for a single run, or run a sweep, or do what a flag such as `--cfg` asks for.

    Returns the `cli.sweep.Sweep`, if there was one.
    """
    with _hydra_environment(), finding_package_lines():
        parsed, flags = _parse_arguments(arguments)
        task, overrides = TaskFunction(run, parsed.overrides), parsed.overrides
        if not parsed.shell_completion:
            overrides = rewrite_overrides(overrides, flags, sweep=False, strict=bool(parsed.cfg))
        if parsed.config_dir is not None:
            check_config_dir(Path(parsed.config_dir), overrides)
        _register_schema(parsed.config_dir)
        sys.argv = ["python -m runner", *overrides, *flags]
        if parsed.shell_completion:
            help.pose_as_script()
        try:
            hydra.main(str(BUILT_IN), "config", version_base="1.3")(task)()
        except COMPOSITION_ERRORS as error:
            if task.has_started and not isinstance(error, HYDRA_ERRORS):
                raise
            raise InputError(explain(error)) from error
    if parsed.shell_completion:
        help.print_completion_script(overrides)
    if task.error is not None:
        raise task.error
    if task.sweep is not None:
        task.sweep.raise_failures()
    return task.sweep


class TaskFunction:
    """What Hydra calls for a single run. Under -m, `hydra_plugins` calls `start_sweep` instead."""

    def __init__(self, run: RunSingle, overrides: Sequence[str]) -> None:
        self.run, self.overrides, self.argv = run, overrides, sys.argv
        self.has_started = False
        self.error: Exception | None = None
        self.sweep: Any = None  # a `cli.sweep.Sweep`, which `hydra_plugins` sets

    def __call__(self, composed: DictConfig) -> None:
        settings = self._start(HydraConfig.get())
        try:
            if settings.mode == RunMode.MULTIRUN:
                raise InputError("a sweep can't use another hydra/launcher; use launcher=slurm")
            with contextlib.chdir(settings.runtime.cwd):
                self.run(composed, as_typed(settings.overrides.task))
        except Exception as error:
            if settings.callbacks:  # they must see that the job failed
                raise
            self.error = error  # raised later, because Hydra would add a message of its own

    def start_sweep(self, config: DictConfig) -> None:
        """Only now is it certain that this is a sweep, as a YAML file may set `hydra.mode`."""
        ours = [o for o in self.overrides if not o.lstrip("+~").startswith(("hydra.", "hydra/"))]
        config.hydra.overrides.task = rewrite_overrides(ours, (), sweep=True)
        if self._start(config.hydra).callbacks:
            log.warning("a sweep doesn't call on_job_start and on_job_end of hydra.callbacks")

    def _start(self, settings: Any) -> Any:
        self.has_started, sys.argv = True, self.argv
        if settings.job.chdir:
            log.warning("hydra.job.chdir has no effect: paths start from the current folder")
        return settings


def as_typed(overrides: Sequence[str]) -> list[str]:
    """Hydra's list of overrides. Iterating over it would resolve their interpolations."""
    texts: Any = OmegaConf.to_container(OmegaConf.create(overrides))  # type: ignore[call-overload]
    return list(texts)


def explain(error: Exception) -> str:
    """Hydra's message and its cause, without the search path and the details of nodes."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(cause := error.__cause__, ConfigAttributeError) and cause.full_key:
        return not_a_key(cause.full_key)
    parts = (str(part).split("Config search path:")[0] for part in (error, cause) if part)
    lines = (line for part in parts for line in part.splitlines() if line.strip())
    details = ("object_type=", "reference_type=")
    text = "\n".join(dict.fromkeys(line for line in lines if not line.strip().startswith(details)))
    if "token recognition error at: '('" in text:
        text += "\nparentheses in an interpolation need quotes, as in ${calc:'2 * (3 + 4)'}"
    return text


def _register_schema(config_dir: str | None) -> None:
    """Give Hydra the defaults, the `model` group and the resolvers that conf/ refers to."""
    store, defaults = ConfigStore.instance(), Config().model_dump(mode="json")
    if config_dir is not None:
        defaults[CONFIG_DIR] = escape_interpolations(str(Path(config_dir).absolute()))
    store.store("schema", defaults)
    for name in family_names():
        store.store(name, {"name": name, **family_named(name).defaults}, group="model")
    for_help = {"help.tasks": help.tasks_as_text, "help.keys": help.keys_as_text}
    for name, resolver in (run_dir.resolvers() | for_help | {"calc": calc.resolver()}).items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def _parse_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Hydra's arguments, and those that aren't overrides. The two kinds may alternate."""
    words = [
        "--info=all" if word in ("--info", "-i") and "=" in following else word
        for word, following in itertools.pairwise([*arguments, ""])
    ]
    parsed = get_args_parser().parse_intermixed_args(words)
    return parsed, [word for word in words if word not in parsed.overrides]


@contextlib.contextmanager
def _hydra_environment() -> Iterator[None]:
    """Set up the global state that Hydra reads, and restore what it and `run_hydra` change."""
    parser: Any = argparse.ArgumentParser
    argv, config, check_help = sys.argv, HydraConfig.instance().cfg, None
    if sys.version_info >= (3, 14):  # its argparse refuses the lazy help text of Hydra 1.3
        check_help, parser._check_help = parser._check_help, lambda *_: None
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # or Hydra would print errors, and exit 1
            yield
    finally:
        sys.argv, HydraConfig.instance().cfg = argv, config
        if check_help is not None:
            parser._check_help = check_help
