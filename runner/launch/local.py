"""Starting a layout's ranks on this machine, and supervising them."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from runner.config.schema import Config
from runner.config.task import task_named
from runner.errors import InfrastructureError, RunError, SignalledError
from runner.launch.rank_info import RankInfo, SilentRankError
from runner.launch.signals import STOPPING, STOPPING_UNSAVED, stop_requests
from runner.launch.worker import LauncherContext, Report, work_as_rank

T = TypeVar("T")

# Imported once by the fork server, instead of once by each rank. The server itself computes
# nothing, because a process that has run PyTorch's threads hangs when it is forked.
PRELOAD = [
    "runner.launch.init_distributed",
    "runner.train.loop",
    "runner.assembly",
    "torch._dynamo",
]
# After one rank fails, the others have this long to close their files.
GRACE_S = 3


def warm_up() -> None:
    """Start the fork server, whose imports then run alongside the caller's."""
    multiprocessing.set_forkserver_preload(PRELOAD)
    # Both helper processes inherit the signal mask. Otherwise a hang-up would kill them, and a
    # Ctrl-C during the server's imports would print a traceback.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        multiprocessing.resource_tracker.ensure_running()  # first, as it unblocks SIGINT
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with _hiding_main():
            multiprocessing.forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    atexit.unregister(_end_server)
    atexit.register(_end_server)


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


def run_processes(work: Callable[[Any], T], config: Config) -> T:
    """Run `work` in a process for each rank. Gives rank 0's result, or the first failure."""
    warm_up()
    context, size = multiprocessing.get_context("forkserver"), config.parallel.world_size
    ranks: dict[Connection, BaseProcess] = {}
    saves = task_named(config.task).owns_run_dir
    pickled = pickle.dumps(work)
    is_in_main = b"\x08__main__" in pickled  # a module's name follows its length
    with tempfile.TemporaryDirectory(prefix="lockstep-") as store_folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe(duplex=False)
                rank_info = RankInfo(rank, size, rank, size, f"{store_folder}/store")
                process = context.Process(
                    target=work_as_rank,
                    args=(pickled, config, rank_info, LauncherContext(), theirs),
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


def _supervise(ranks: dict[Connection, BaseProcess], stopping: bytes) -> Any:
    def forward() -> None:
        for process in ranks.values():
            process.terminate()

    reports: dict[Connection, Report] = {}
    deadline = float("inf")
    with stop_requests(stopping, forward) as signalled:
        while len(reports) < len(ranks) and time.monotonic() < deadline:
            for connection in wait([c for c in ranks if c not in reports], timeout=0.2):
                assert isinstance(connection, Connection)
                report = _receive_report(connection, ranks[connection], signalled())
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


def _is_unexplained_time_out(error: Exception | None) -> bool:
    """As after a hang in which a rank's heartbeat goes on. Only gloo's text tells a time-out."""
    return "Timed out" in str(error) and not isinstance(error, SilentRankError)


def _show_stack(process: BaseProcess) -> None:
    assert process.pid is not None
    print(f"{process.name} didn't end with the others. It is at:", file=sys.stderr, flush=True)
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.5)


def _receive_report(connection: Connection, process: BaseProcess, received: int) -> Report:
    try:
        report: Report = connection.recv()
    except (EOFError, OSError):
        process.join()
        code = process.exitcode or 0
        if received and code == -signal.SIGTERM:  # before it had anything to save
            return Report(error=SignalledError(received))
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with status {code}"
        )
        hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return Report(error=RunError(f"{process.name} {how}{hint}"))
    return report
