"""The local launcher: a process for each rank on this machine, and their supervision.

    launcher (the command)        fork server         rank
    warm_up ------------------->  imports torch
    checks config and data
    run_processes ------------->  forks ----------->  _work_as_rank: connects, calls work(mesh)
    _supervise  <-------- a result or an error -----  exits

Ranks ignore Ctrl-C. The launcher forwards the first stop signal as SIGTERM, on which training saves
and stops; a second Ctrl-C kills them. Once a rank has failed, the others get `GRACE_S` to end, and
the earliest failure is raised. If the launcher dies, so do its ranks.
"""

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import DupFd
from typing import Any, TypeVar, cast

from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import (
    CommandError,
    InfrastructureError,
    RunError,
    SignalledError,
    is_infrastructure_fault,
    reporting_shortages,
)
from runner.launch.network import LOOPBACK_INTERFACE
from runner.launch.rank_info import RankInfo, SilentRankError
from runner.launch.signals import STOPPING, STOPPING_UNSAVED, stop_requests
from runner.process import signals_blocked

T = TypeVar("T")
# Imported once by the fork server, instead of once by each rank. The server itself computes
# nothing, because a process that has run PyTorch's threads hangs when it is forked.
PRELOAD = ["runner.launch.init_distributed", "torch._dynamo"]
# After one rank fails, the others have this long to close their files.
GRACE_S = 3


def warm_up(modules: Sequence[str] = ()) -> None:
    """Start the fork server, unless it is running. It imports `modules` while the caller works."""
    multiprocessing.set_forkserver_preload([*PRELOAD, *modules])
    # Both helper processes inherit the signal mask. Otherwise a hang-up would kill them, and a
    # Ctrl-C during the server's imports would print a traceback.
    with signals_blocked(signal.SIGHUP):
        multiprocessing.resource_tracker.ensure_running()  # first, as it unblocks SIGINT
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with _hiding_main():
            multiprocessing.forkserver.ensure_running()
    atexit.unregister(_end_server)
    atexit.register(_end_server)


def run_processes(work: Callable[[Any], T], config: Config) -> T:
    """Run `work` in a process for each rank. Gives rank 0's result, or the first failure."""
    warm_up()
    context, size = multiprocessing.get_context("forkserver"), config.parallel.world_size
    ranks: dict[Connection, BaseProcess] = {}
    saves = config.purpose is Purpose.TRAIN
    pickled = pickle.dumps(work)
    is_in_main = b"\x08__main__" in pickled  # a module's name follows its length
    with tempfile.TemporaryDirectory(prefix="lockstep-") as store_folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                rank_info = RankInfo(rank, size, rank, size, f"{store_folder}/store")
                process = context.Process(
                    target=_work_as_rank,
                    args=(pickled, config, rank_info, _LauncherContext(), theirs),
                    name=f"rank {rank}",
                )
                with contextlib.nullcontext() if is_in_main else _hiding_main():
                    process.start()
                theirs.close()
                ranks[ours] = process
            result: T = _supervise(ranks, STOPPING if saves else STOPPING_UNSAVED)
            return result
        finally:
            for connection, started in ranks.items():
                started.kill()
                started.join()
                connection.close()


@dataclass(frozen=True)
class _Exit:
    """What a rank sends to the launcher as it exits."""

    result: Any = None
    error: CommandError | None = None
    time: float = 0.0


def _supervise(ranks: dict[Connection, BaseProcess], stopping: bytes) -> Any:
    def forward() -> None:
        for process in ranks.values():
            process.terminate()

    reports: dict[Connection, _Exit] = {}
    deadline = float("inf")
    with stop_requests(stopping, forward) as signalled:
        while len(reports) < len(ranks) and time.monotonic() < deadline:
            for connection in wait([c for c in ranks if c not in reports], timeout=0.2):
                assert isinstance(connection, Connection)
                report = _receive_exit(connection, ranks[connection], signalled())
                reports[connection] = report
                if report.error is not None and (
                    report.time == 0 or not isinstance(report.error, SignalledError)
                ):
                    deadline = min(deadline, time.monotonic() + GRACE_S)
    hung: list[BaseProcess] = []  # the others timed out waiting for these
    if all(isinstance(r.error, InfrastructureError | None) for r in reports.values()):
        hung = [process for connection, process in ranks.items() if connection not in reports]
    for process in hung:
        _show_stack(process)
    # The others fail because of the first, and a rank that died without reporting came first.
    for report in sorted(
        reports.values(), key=lambda r: (r.time > 0 and isinstance(r.error, SignalledError), r.time)
    ):
        if isinstance(report.error, SignalledError) and signalled():
            raise SignalledError(signalled())
        if hung and _is_unexplained_time_out(report.error):
            names = " and ".join(process.name for process in hung)
            raise InfrastructureError(f"{names} didn't respond, and {report.error}")
        if report.error is not None:
            raise report.error
    return reports[next(iter(ranks))].result


def _receive_exit(connection: Connection, process: BaseProcess, received: int) -> _Exit:
    try:
        return cast(_Exit, connection.recv())
    except (EOFError, OSError):
        process.join()
        code = process.exitcode or 0
        if received and code == -signal.SIGTERM:  # before it had anything to save
            return _Exit(error=SignalledError(received))
        if code >= 0:
            return _Exit(error=RunError(f"{process.name} exited with status {code}"))
        name = signal.Signals(-code).name
        hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return _Exit(error=RunError(f"{process.name} was killed by {name}{hint}"))


def _is_unexplained_time_out(error: Exception | None) -> bool:
    """As after a hang in which a rank's heartbeat goes on. Only gloo's text tells a time-out."""
    return "Timed out" in str(error) and not isinstance(error, SilentRankError)


def _show_stack(process: BaseProcess) -> None:
    assert process.pid is not None
    print(f"{process.name} didn't end with the others. It is at:", file=sys.stderr, flush=True)
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.5)


@contextlib.contextmanager
def _hiding_main() -> Iterator[None]:
    """Keep new processes from importing the caller's script, which may have no main guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _end_server() -> None:
    """Kill the fork server, which would otherwise outlive the launcher until its imports end."""
    if server := getattr(multiprocessing.forkserver._forkserver, "_forkserver_pid", None):
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


class _LauncherContext:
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


def _work_as_rank(
    work: bytes,
    config: Config,
    rank_info: RankInfo,
    context: _LauncherContext,
    launcher: Connection,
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
        launcher.send(_Exit(result if rank_info.rank == 0 else None))
    except CommandError as error:
        launcher.send(_Exit(error=error, time=time.monotonic()))
    except BaseException as error:
        failed_at = time.monotonic()
        cause = traceback.format_exception_only(error)[-1].strip()
        kind = InfrastructureError if is_infrastructure_fault(error) else RunError
        failure = kind(
            f"rank {rank_info.rank} failed: {cause}\n\n{traceback.format_exc().rstrip()}"
        )
        launcher.send(_Exit(error=failure, time=failed_at))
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
