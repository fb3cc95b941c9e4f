"""A run's folder: who may write to it, and the files that describe it."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import yaml

from runner.config.schema import Config
from runner.errors import InputError
from runner.files import output_problems, write_atomically
from runner.tracking.metrics import METRICS

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG = "config.yaml"
LOCK = ".lock"
HEADER = "# Lockstep run folder, format "


@contextlib.contextmanager
def exclusive(run_dir: Path) -> Iterator[None]:
    """Hold the folder against other launches. The system frees the lock when its holder dies."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        file = (run_dir / LOCK).open("a+")
    except OSError as error:
        raise InputError(f"run_dir={run_dir} can't be written to: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                file.seek(0)
                raise InputError(
                    f"run_dir={run_dir} is in use by {file.read() or 'another launch'}; "
                    "stop that one, or choose another run_dir"
                ) from None
            log.warning(
                "%s can't be locked (%s), so never launch it twice at once", run_dir, error.strerror
            )
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
        yield


def run_dir_problems(run_dir: str) -> Iterator[str]:
    """Why training may not write to `run_dir`."""
    yield from output_problems("run_dir", run_dir, folder=True)
    config, is_run = Path(run_dir) / CONFIG, (Path(run_dir) / METRICS).exists()
    if Path(run_dir) == Path():
        yield "run_dir is empty or the current folder; name a folder for this run alone"
    elif config.is_file() and not is_run and not config.read_bytes().startswith(HEADER.encode()):
        yield f"run_dir={run_dir} has a {CONFIG} that isn't a run's; name another folder"


def write_config(config: Config) -> None:
    text = yaml.safe_dump(json.loads(config.model_dump_json()), sort_keys=False, allow_unicode=True)
    write_atomically(Path(config.run_dir) / CONFIG, f"{HEADER}{FORMAT_VERSION}\n{text}")
