"""The entry point of each rank that the local launcher starts."""

import contextlib
import faulthandler
import fcntl
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import DupFd
from typing import Any

from runner.config.schema import Config
from runner.errors import (
    CommandError,
    InfrastructureError,
    RunError,
    is_infrastructure_fault,
    reporting_shortages,
)
from runner.launch.network import LOOPBACK_INTERFACE
from runner.launch.rank_info import RankInfo


@dataclass(frozen=True)
class Report:
    """What a rank sends to the launcher as it exits."""

    result: Any = None
    error: CommandError | None = None
    time: float = 0.0


class LauncherContext:
    """The launcher's environment and standard streams, which a fork server's child lacks."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)
        self.streams: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        streams = {}
        for number in (0, 1, 2):
            with contextlib.suppress(OSError):  # it may be closed
                os.fstat(number)
                streams[number] = DupFd(number)
        return {"environment": self.environment, "streams": streams}

    def adopt(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
        for number, stream in self.streams.items():
            os.dup2(received := stream.detach(), number)
            os.close(received)
        if 0 in self.streams:
            sys.stdin = open(0, closefd=False)  # noqa: SIM115


def work_as_rank(
    work: bytes, config: Config, rank_info: RankInfo, context: LauncherContext, launcher: Connection
) -> None:
    """Run the pickled `work`, tell the launcher how it went, and exit."""
    gc.freeze()  # or garbage collection would trigger copy-on-write of the fork server's pages
    for number in (signal.SIGINT, signal.SIGHUP):  # the launcher forwards them as SIGTERM
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    context.adopt()
    faulthandler.register(signal.SIGUSR1, 2)  # the launcher asks a hung rank for its stack
    try:
        from runner.launch.init_distributed import init_distributed

        with reporting_shortages(), init_distributed(rank_info, config) as mesh:
            result = pickle.loads(work)(mesh)
        launcher.send(Report(result if rank_info.rank == 0 else None))
    except CommandError as error:
        launcher.send(Report(error=error, time=time.monotonic()))
    except BaseException as error:
        failed_at = time.monotonic()
        cause = traceback.format_exception_only(error)[-1].strip()
        kind = InfrastructureError if is_infrastructure_fault(error) else RunError
        failure = kind(
            f"rank {rank_info.rank} failed: {cause}\n\n{traceback.format_exc().rstrip()}"
        )
        launcher.send(Report(error=failure, time=failed_at))
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(0)  # without waiting for threads that are stuck on a dead rank


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    # A signal ends the process when the launcher's pipe closes, even while it is stuck with the
    # GIL. That is SIGIO, or on Linux SIGKILL, which also ends a process that is stopped.
    if sys.platform == "linux":
        fcntl.fcntl(launcher.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(launcher.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(launcher.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    launcher.join()
    os._exit(1)
