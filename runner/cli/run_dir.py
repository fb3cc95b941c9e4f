"""Making `run_dir` and Hydra's output folder one folder, whichever of them the user named.

conf/config.yaml gives Hydra's folder keys defaults under which Hydra itself creates nothing.
"""

import functools
import logging
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from runner.cli.arguments import escape_interpolations
from runner.launch.ranks import agreed

log = logging.getLogger(__name__)

DEFAULT = "${new_run_dir:}"
# A value of hydra.run.dir or hydra.sweep.dir that has one of these derives from `run_dir`.
DERIVED = ("${run_dir}", "${hydra_run_dir:}")


def resolvers() -> dict[str, Callable[..., str]]:
    fresh = functools.cache(_fresh_name)  # one name for all points of a sweep

    def new_run_dir() -> str:
        return (HydraConfig.initialized() and _named_in_hydra()) or fresh()

    def hydra_run_dir(*, _root_: DictConfig) -> str:
        """Hydra creates this folder before validation, so it is `.` unless Hydra writes files."""
        hydra = _root_.hydra
        if hydra.output_subdir is None and "handlers" not in hydra.job_logging:
            return "."
        _set_output_dir(_default_output_dir())
        return str(Path(_root_.run_dir).expanduser())

    return {"new_run_dir": new_run_dir, "hydra_run_dir": hydra_run_dir}


def resolve_run_dir(composed: DictConfig) -> Path:
    """A run's or a sweep's `run_dir`, in which Hydra's folder keys mean the default folder."""
    if any(name in _dir_as_written() for name in DERIVED):
        with read_write(node := _hydra_node()):
            node.dir = DEFAULT
    _set_output_dir(_default_output_dir())
    return Path(os.path.expanduser(str(composed.run_dir)))  # noqa: PTH111


def run_dir_as_written(run_dir: object) -> object:
    """`run_dir`, or in place of its default Hydra's folder key, if that reads the environment."""
    named = _dir_as_written()
    return named if run_dir == DEFAULT and "oc.env" in named else run_dir


def named_subdir() -> str | None:
    """The point's folder within the sweep's, if the user has set `hydra.sweep.subdir`."""
    subdir = str(HydraConfig.get().sweep.subdir)
    return None if subdir == "." else subdir


def set_run_dir(composed: DictConfig, folder: Path, sweep_folder: Path | None = None) -> None:
    """From here on, `${run_dir}` and Hydra's own folder keys all lead to `folder`."""
    composed.run_dir = escape_interpolations(str(folder))
    _set_output_dir(escape_interpolations(str(_absolute(folder))))
    with read_write(node := _hydra_node()):
        node.dir = escape_interpolations(str(sweep_folder or folder))
        if sweep_folder is not None:
            node.subdir = escape_interpolations(os.path.relpath(folder, sweep_folder))


def warn_if_outranked(run_dir: Path) -> None:
    """Warn if the user named two different folders."""
    named = _named_in_hydra()
    if named and not _absolute(run_dir).is_relative_to(_absolute(Path(named))):
        key = "hydra.sweep.dir" if HydraConfig.get().mode == RunMode.MULTIRUN else "hydra.run.dir"
        log.warning("%s=%s has no effect: run_dir=%s takes precedence", key, named, run_dir)


def _hydra_node() -> Any:
    hydra = HydraConfig.get()
    return hydra.sweep if hydra.mode == RunMode.MULTIRUN else hydra.run


def _named_in_hydra() -> str | None:
    is_derived = any(name in _dir_as_written() for name in (DEFAULT, *DERIVED))
    return None if is_derived else str(_hydra_node().dir)


def _default_output_dir() -> str:
    """An interpolation where it can be: under torchrun, choosing a name takes a rendezvous."""
    if named := _named_in_hydra():
        return escape_interpolations(str(_absolute(Path(named))))
    return "${hydra.runtime.cwd}/" + DEFAULT


def _set_output_dir(value: str) -> None:
    runtime: Any = HydraConfig.get().runtime
    with read_write(runtime):
        runtime.output_dir = value


def _dir_as_written() -> str:
    values: Any = OmegaConf.to_container(_hydra_node())
    return str(values["dir"])


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _fresh_name() -> str:
    return agreed("run_dir", f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}")
