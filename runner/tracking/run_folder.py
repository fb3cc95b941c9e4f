"""A run's folder: its lock and its `config.yaml`."""

import contextlib
import errno
import json
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock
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
LOCK_WAIT_S = 0.5  # `is_locked` takes the lock for an instant
REQUEUE_LOCK_WAIT_S = 300  # an NFS or Lustre server frees a dead node's locks when its lease ends
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def exclusive(run_dir: Path) -> Iterator[None]:
    """Lock the folder against other launches. The system frees the lock when its holder dies."""
    requeued = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
    lock = filelock.FileLock(run_dir / LOCK, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            if requeued and is_locked(run_dir):
                log.info("waiting up to %d s for the lock on %s", REQUEUE_LOCK_WAIT_S, run_dir)
            stack.enter_context(lock.acquire(REQUEUE_LOCK_WAIT_S if requeued else LOCK_WAIT_S))
            (run_dir / LOCK).write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except filelock.Timeout:
            holder = (run_dir / LOCK).read_text() or "another launch"
            raise InputError(
                f"run_dir={run_dir} is in use by {holder}; stop that one, or choose another run_dir"
            ) from None
        except OSError as error:
            reason = error.strerror
            if error.errno not in NO_LOCKS:
                raise InputError(f"run_dir={run_dir} can't be written to: {reason}") from error
            log.warning(
                "%s can't be locked (%s), so never launch it twice at once", run_dir, reason
            )
        yield


def is_locked(run_dir: Path) -> bool:
    """Whether a live process holds the folder's lock. This creates and changes nothing."""
    path = run_dir / LOCK
    try:  # NFS locks only a file that is open for writing, which another user's can't be
        with path.open("r+" if os.access(path, os.W_OK) else "r") as file:
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return False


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
