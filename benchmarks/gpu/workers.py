"""Processes that can fail or hang without ending the command.

Each is forked from a server that has done the imports, so it pays only for its CUDA context.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from runner.launch import local

PRELOAD = [*local.PRELOAD, "runner.api", "runner.cli.from_python", "runner.job.train"]
LOG_CHARACTERS = 4000

Result = dict[str, Any]  # it has "ok"
Work = Callable[[Path], Result]  # is given an empty folder

_command: Connection  # in a worker, its end of the pipe


class WorkerError(Exception):
    """The arguments are one line that says what went wrong, and the end of the worker's output."""

    def as_result(self) -> Result:
        return {"ok": False, "error": self.args[0], "log": self.args[1]}


def start_server() -> None:
    # Workers are killed, so the tracker has their semaphores to remove, which needs no warning.
    sys.warnoptions.append("ignore:resource_tracker")
    multiprocessing.set_forkserver_preload(PRELOAD)
    multiprocessing.forkserver.ensure_running()


def report(message: object) -> Any:
    """In a worker: send a message to the command, and wait for its next request."""
    _command.send(message)
    return _command.recv()


class Worker:
    """A process that runs `work`. It has `patience_s` for each message, and then is killed."""

    def __init__(self, work: Work, patience_s: float) -> None:
        context = multiprocessing.get_context("forkserver")
        self._folder = tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(work, theirs, self._log))
        self._process.start()
        theirs.close()
        self._patience_s, self._asked_at = patience_s, time.monotonic()
        self._inbox: list[Any] = []

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._asked_at

    @property
    def patience_left_s(self) -> float:
        return max(0.0, self._patience_s - self.waited_s)

    def settle(self) -> None:
        """Wait until it uses neither cores nor GPU: it has a message, or it has ended."""
        if not self._inbox:
            self._inbox.append(message := self._next_message())
            if isinstance(message, WorkerError):
                self.close()

    def receive(self) -> Any:
        self.settle()
        if isinstance(self._inbox[0], WorkerError):
            raise self._inbox[0]
        return self._inbox.pop()

    def ask(self, request: object) -> Any:
        with contextlib.suppress(OSError):  # `receive` says how it ended
            self.connection.send(request)
        self._asked_at = time.monotonic()
        return self.receive()

    def close(self) -> None:
        """End it, with the ranks and compilers that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                process = psutil.Process(self._process.pid)
                for member in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
        self._process.join(10)  # by then its GPU memory is free, unless the driver hangs
        self.connection.close()
        self._folder.cleanup()

    def _next_message(self) -> Any:
        if not self.connection.poll(self.patience_left_s):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGUSR1)  # it prints its stack
            time.sleep(0.5)
            return self._error(f"no answer within {self._patience_s:g} s (--patience)")
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(10)
            return self._error(f"the process ended with status {self._process.exitcode}")
        return self._error(message.args[0]) if isinstance(message, WorkerError) else message

    def _error(self, what: str) -> WorkerError:
        return WorkerError(what, self._log.read_text(errors="replace")[-LOG_CHARACTERS:])


def _work(work: Work, connection: Connection, log: Path) -> None:
    global _command
    _command = connection
    gc.freeze()  # or garbage collection would copy the server's pages
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)
    (folder := log.with_name("work")).mkdir()
    try:
        outcome: Result | WorkerError = work(folder)
    except Exception as error:
        traceback.print_exc()
        outcome = WorkerError(f"{type(error).__name__}: {error}".strip().partition("\n")[0])
    report(outcome)  # it stays, so that `close` can find its children


def results_of(
    works: Mapping[str, Work], at_once: int, patience_s: float
) -> Iterator[tuple[str, Result]]:
    """Run each work in a process of its own, and yield the results as they come."""
    waiting, running = list(works), dict[str, Worker]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                name = waiting.pop(0)
                running[name] = Worker(works[name], patience_s)
            timeout = min(worker.patience_left_s for worker in running.values())
            ready = wait([worker.connection for worker in running.values()], timeout)
            for name, worker in list(running.items()):
                if worker.connection in ready or not worker.patience_left_s:
                    try:
                        result = worker.receive()
                    except WorkerError as error:
                        result = error.as_result()
                    running.pop(name).close()
                    yield name, result | {"seconds": round(worker.waited_s, 1)}
    finally:
        for worker in running.values():
            worker.close()
