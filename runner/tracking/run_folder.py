"""A run's folder: its lock and its `config.yaml`."""

import contextlib
import errno
import json
import logging
import os
import socket
import time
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
LEASE = ".lease"
HEADER = "# Lockstep run folder, format "
LOCK_WAIT_S = 0.5  # `is_locked` takes the lock for an instant
REQUEUE_LOCK_WAIT_S = 300  # an NFS or Lustre server frees a dead node's locks when its lease ends
LEASE_S, RENEWAL_S = 60, 2
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def write_config(config: Config) -> None:
    text = yaml.safe_dump(json.loads(config.model_dump_json()), sort_keys=False, allow_unicode=True)
    write_atomically(Path(config.run_dir) / CONFIG, f"{HEADER}{FORMAT_VERSION}\n{text}")


def run_dir_problems(run_dir: str) -> Iterator[str]:
    """Why training may not write to `run_dir`."""
    yield from output_problems("run_dir", run_dir, folder=True)
    config, is_run = Path(run_dir) / CONFIG, (Path(run_dir) / METRICS).exists()
    if Path(run_dir) == Path():
        yield "run_dir is empty or the current folder; name a folder for this run alone"
    elif config.is_file() and not is_run and not config.read_bytes().startswith(HEADER.encode()):
        yield f"run_dir={run_dir} has a {CONFIG} that isn't a run's; name another folder"


@contextlib.contextmanager
def exclusive(run_dir: Path) -> Iterator[None]:
    """Lock the folder against other launches. The lock ends with its holder, however that dies."""
    with contextlib.ExitStack() as stack:
        try:
            try:
                stack.enter_context(_flock(run_dir))
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                stack.enter_context(_lease(run_dir))
            (run_dir / LOCK).write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except filelock.Timeout:
            named = (run_dir / LOCK).exists() and (run_dir / LOCK).read_text()
            raise InputError(
                f"run_dir={run_dir} is in use by {named or 'another launch'}; stop that one, or "
                "choose another run_dir"
            ) from None
        except OSError as error:
            raise InputError(f"run_dir={run_dir} can't be written to: {error.strerror}") from error
        yield


def is_locked(run_dir: Path) -> bool:
    """Whether a live process holds the folder's lock. This creates and changes nothing."""
    if (renewed := _renewed_at(run_dir)) is not None and time.time() - renewed < LEASE_S:
        owner = filelock.SoftFileLease(run_dir / LEASE).owner
        return owner is None or owner.hostname != socket.gethostname() or is_alive(owner.pid)
    path = run_dir / LOCK
    try:  # NFS locks only a file that is open for writing, which another user's can't be
        with path.open("r+" if os.access(path, os.W_OK) else "r") as file:
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return False


def is_alive(process: int) -> bool:
    """Whether this host has a process with that id."""
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's
        pass
    return True


def _flock(run_dir: Path) -> contextlib.AbstractContextManager[object]:
    requeued = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
    if requeued and is_locked(run_dir):
        log.info("waiting up to %d s for the lock on %s", REQUEUE_LOCK_WAIT_S, run_dir)
    lock = filelock.FileLock(run_dir / LOCK, fallback_to_soft=False)
    return lock.acquire(timeout=REQUEUE_LOCK_WAIT_S if requeued else LOCK_WAIT_S)


def _lease(run_dir: Path) -> contextlib.AbstractContextManager[object]:
    """For a file system without locks: a file that its holder keeps touching.

    It is taken over at once from a dead process of this host, and otherwise after `LEASE_S`
    without a touch. A touch shows that its holder is alive, and so ends the wait.
    """
    lease = filelock.SoftFileLease(
        run_dir / LEASE,
        lease_duration=LEASE_S,
        heartbeat_interval=RENEWAL_S,
        on_compromise=_die_if_taken_over,
    )
    renewed = _renewed_at(run_dir)
    if (owner := lease.owner) is not None and owner.hostname == socket.gethostname():
        return lease.acquire(timeout=LOCK_WAIT_S)
    if owner is not None:
        log.info("waiting up to %d s to see if %s still uses %s", LEASE_S, owner.hostname, run_dir)
    return lease.acquire(
        timeout=2 * LEASE_S, cancel_check=lambda: _renewed_at(run_dir) not in (renewed, None)
    )


def _renewed_at(run_dir: Path) -> float | None:
    try:
        with (run_dir / LEASE).open("rb") as file:  # opening it refreshes NFS's cached times
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def _die_if_taken_over(loss: filelock.LeaseCompromise) -> None:
    """A process that was suspended for longer than its lease must not write again."""
    if loss.reason != "refresh-failed":
        log.error("%s was removed or taken over, so this launch ends at once", loss.lock_file)
        os._exit(1)
