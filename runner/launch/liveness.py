"""Naming the ranks that don't answer, which the time-out of a collective doesn't do.

`ConnectDeadline` limits the set-up of each communicator, which NCCL's watchdog doesn't cover.

`Heartbeat` finds a stopped process or a lost node during the run. A thread of each rank counts
beats in the rendezvous store, also while the rank compiles, saves or waits, so a slow rank is never
taken for a silent one. The first and the last rank read all counts, and post the ranks whose counts
stand still. Time is measured in beats, as a clock would run on while a whole job is suspended.
"""

import contextlib
import json
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from runner.errors import InfrastructureError, is_infrastructure_fault
from runner.launch.rank_info import ANSWERS_AGAIN, SILENT_WARNING, SilentRankError
from runner.launch.rendezvous import name_ranks
from runner.launch.slurm.attempt import Attempt
from runner.tracking.logs import print_line

log = logging.getLogger(__name__)

T = TypeVar("T")
SILENCE_S = 30
MISSED_BEATS = 6  # in that time


@dataclass
class ConnectDeadline:
    """Runs each set-up in a thread, since a call that is stuck in NCCL can't be interrupted."""

    store: dist.Store  # a separate connection, as a stuck set-up keeps the main one locked
    rank: int
    hosts: Sequence[str]
    device: torch.device
    seconds: float
    count: int = 0  # all ranks set up their communicators in the same order

    def __call__(self, name: str, ranks: Sequence[int], connect: Callable[[], T]) -> T:
        """The result of `connect`, which all of `ranks` call to set up the communicator `name`."""
        self.count += 1
        self.store.set(f"connecting/{self.count}/{self.rank}", "")
        result: Future[T] = Future()
        threading.Thread(target=self._run, args=(connect, result), daemon=True).start()
        if not wait([result], self.seconds).done:
            problem = f"didn't connect within {self.seconds:g} s (parallel.connect_timeout_s)"
        elif isinstance(error := result.exception(), RuntimeError):
            problem = f"failed to connect: {' '.join(str(error).split())}"
        else:
            return result.result()
        diagnosis, absent = self._diagnosis(ranks)
        raise InfrastructureError(
            f"the {name} communicator of {name_ranks(ranks, self.hosts)} {problem}. {diagnosis}",
            absent,
        )

    def _run(self, connect: Callable[[], T], result: Future[T]) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # each thread has its own current device
            result.set_result(connect())
        except BaseException as error:
            result.set_exception(error)

    def _diagnosis(self, ranks: Sequence[int]) -> tuple[str, list[int]]:
        """With the ranks that never came. A lost store may be the fault of either end."""
        try:
            absent = [r for r in ranks if not self.store.check([f"connecting/{self.count}/{r}"])]
        except dist.DistError:
            server = name_ranks([0], self.hosts)
            return f"It has also lost {server}, which serves the rendezvous", []
        if absent:
            return f"It is waiting for {name_ranks(absent, self.hosts)}", absent
        return (
            "All of these ranks got that far, so check the network between them: "
            "NCCL_SOCKET_IFNAME, NCCL_IB_HCA and GLOO_SOCKET_IFNAME choose it, and "
            "NCCL_DEBUG=INFO shows what NCCL tried"
        ), []


class Heartbeat:
    """Create it on every rank before a collective, and enter `beating` after that collective."""

    def __init__(self, store: dist.Store, rank: int, hosts: Sequence[str], timeout_s: float):
        self.store, self.rank, self.hosts, self.timeout_s = store, rank, hosts, timeout_s
        self.period_s = min(SILENCE_S, timeout_s / 2) / MISSED_BEATS
        self.watchers = (0, len(hosts) - 1)
        self._posted: list[int] = []  # the silent ranks, as the watchers have posted them
        self._unanswered = 0  # beats since the store last answered
        self._done = threading.Event()
        store.set(f"beats/{rank}", "0")
        store.set(f"silent/{rank}", "[]")

    @property
    def silent(self) -> list[int]:
        """A store that doesn't answer stands for rank 0, on whose node it is served."""
        has_lost_store = self.rank > 0 and self._unanswered > MISSED_BEATS
        return [0] if has_lost_store else self._posted

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """A failure of communication in this block is blamed on the silent ranks, if any."""
        # Two threads, since a call to a store that has gone silent doesn't return.
        threads = [threading.Thread(target=f, daemon=True) for f in (self._beat, self._announce)]
        for thread in threads:
            thread.start()
        try:
            yield
        except Exception as error:
            if not (self.silent and is_infrastructure_fault(error)):
                raise
            raise SilentRankError(
                f"{name_ranks(self.silent, self.hosts)} went silent, as a stopped process or a "
                f"lost node does, and the other ranks gave up: {' '.join(str(error).split())}"
            ) from error
        finally:
            self._done.set()
            for thread in threads:
                thread.join(self.period_s)

    def _beat(self) -> None:
        beats, seen, missed = 0, dict[int, bytes](), Counter[int]()
        names = [f"beats/{rank}" for rank in range(len(self.hosts))]
        # If the store is lost, `_unanswered` tells.
        with contextlib.suppress(RuntimeError):
            while not self._done.wait(self.period_s):
                beats += 1
                self.store.set(names[self.rank], str(beats))
                if self.rank in self.watchers:
                    for rank, count in enumerate(self.store.multi_get(names)):
                        missed[rank] = missed[rank] + 1 if seen.get(rank) == count else 0
                        seen[rank] = count
                    silent = [rank for rank in missed if missed[rank] >= MISSED_BEATS]
                    self.store.set(f"silent/{self.rank}", json.dumps(silent))
                posts = self.store.multi_get([f"silent/{rank}" for rank in self.watchers])
                self._posted = sorted({rank for post in posts for rank in json.loads(post)})
                self._unanswered = 0

    def _announce(self) -> None:
        """Rank 0 tells the user of each change. While it is silent itself, the last rank does."""
        before: list[int] = []
        while not self._done.wait(self.period_s):
            self._unanswered += 1
            if (silent := self.silent) == before:
                continue
            ranks = name_ranks(silent or before, self.hosts)
            message = (
                f"{SILENT_WARNING}{ranks} for {MISSED_BEATS * self.period_s:g} s. The other ranks "
                f"wait for up to {self.timeout_s:g} s (parallel.timeout_s)"
                if silent
                else f"{ANSWERS_AGAIN}{ranks}"
            )
            log.debug("%s", message)
            if self.rank in self.watchers and (attempt := Attempt.current()):
                attempt.post_silent(self.rank, silent)
            if self.rank == self.watchers[0 in (silent or before)]:
                print_line(message, sys.stderr)  # only rank 0's log reaches the console
            before = silent
