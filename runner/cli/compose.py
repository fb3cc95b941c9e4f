"""Running Hydra on a command line."""

import contextlib
import functools
import os
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import runner
from runner.cli import help
from runner.cli.arguments import rewrite_arguments
from runner.config.family import family_named, family_names
from runner.config.schema import Config
from runner.errors import InputError
from runner.launch.ranks import agreed

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


class Composition:
    """Hydra's task function. It keeps a single run's config, to be run once Hydra has returned.

    Inside Hydra, an error would get a line of Hydra's own.
    """

    single: tuple[DictConfig, list[str]] | None = None  # the config and its overrides
    sweep: Any = None  # a `cli.sweep.Sweep`, which `hydra_plugins` sets and runs under -m

    def __call__(self, composed: DictConfig) -> None:
        self.single = composed, list(HydraConfig.get().overrides.task)


def compose(arguments: Sequence[str]) -> tuple[DictConfig, list[str]] | None:
    """A single run's config and overrides. None after a sweep, which has then run, or `--cfg`."""
    register_schema()
    composition, conf = Composition(), Path(runner.__file__).parent / "conf"
    with _as_command_line(rewrite_arguments(arguments)):
        try:
            hydra.main(str(conf), "config", version_base="1.3")(composition)()
        except HYDRA_ERRORS as error:
            raise InputError(explain(error)) from error
    if composition.sweep is not None:
        composition.sweep.raise_failures()
    return composition.single


def register_schema() -> None:
    """Give Hydra the defaults, the `model` group and the resolvers that conf/ refers to."""
    store = ConfigStore.instance()
    store.store("schema", Config().model_dump(mode="json"))
    for name in family_names():
        store.store(name, {"name": name, **family_named(name).defaults}, group="model")
    resolvers = {
        "new_run_dir": functools.cache(_new_run_dir),  # one name for all points of a sweep
        "help.tasks": help.tasks_as_text,
        "help.keys": help.keys_as_text,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)  # type: ignore[arg-type]


def explain(error: Exception) -> str:
    """Hydra's message and its cause, without the search path and the details of nodes."""
    if isinstance(error, InputError):
        return str(error)
    parts = (str(part).split("Config search path:")[0] for part in (error, error.__cause__) if part)
    lines = (line for part in parts for line in part.splitlines() if line.strip())
    details = ("object_type=", "reference_type=")
    return "\n".join(dict.fromkeys(line for line in lines if not line.strip().startswith(details)))


@contextlib.contextmanager
def _as_command_line(arguments: Sequence[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`. Without HYDRA_FULL_ERROR it would print errors itself and exit 1."""
    os.environ["HYDRA_FULL_ERROR"] = "1"
    before, sys.argv = sys.argv, ["runner", *arguments]
    try:
        yield
    finally:
        sys.argv = before


def _new_run_dir() -> str:
    return agreed("run_dir", f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")
