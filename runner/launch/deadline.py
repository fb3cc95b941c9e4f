"""A deadline for setting up communicators, which NCCL's watchdog doesn't cover."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from runner.errors import InfrastructureError
from runner.launch.agreement import name_ranks

T = TypeVar("T")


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
        raise InfrastructureError(
            f"the {name} communicator of {name_ranks(ranks, self.hosts)} {problem}. "
            + self._diagnosis(ranks)
        )

    def _run(self, connect: Callable[[], T], result: Future[T]) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # each thread has its own current device
            result.set_result(connect())
        except BaseException as error:
            result.set_exception(error)

    def _diagnosis(self, ranks: Sequence[int]) -> str:
        try:
            absent = [r for r in ranks if not self.store.check([f"connecting/{self.count}/{r}"])]
        except dist.DistError:
            return f"It has also lost {name_ranks([0], self.hosts)}, which serves the rendezvous"
        if absent:
            return f"It is waiting for {name_ranks(absent, self.hosts)}"
        return (
            "All of these ranks got that far, so check the network between them: "
            "NCCL_SOCKET_IFNAME, NCCL_IB_HCA and GLOO_SOCKET_IFNAME choose it, and "
            "NCCL_DEBUG=INFO shows what NCCL tried"
        )
