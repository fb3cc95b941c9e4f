"""The request queue, which passes requests from the HTTP thread to the engine's thread."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from runner.inference.completion import NOT_FINITE, Completion, Delta
from runner.inference.engine import Engine
from runner.inference.serving.protocol import HttpError

# How long the engine's thread waits for a request before it checks for a stop signal.
IDLE_WAIT_S = 0.2


class PendingRequest:
    """The completions of one request."""

    def __init__(self, completions: list[Completion], streamed: bool) -> None:
        self.completions, self._streamed = completions, streamed
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[tuple[int, Delta] | HttpError] = asyncio.Queue()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each completion's index with its new output, until all have finished."""
        left = len(self.completions)
        while left:
            if isinstance(update := await self._updates.get(), HttpError):
                raise update
            left -= update[1].ending is not None
            yield update

    async def done(self) -> list[Completion]:
        async for _ in self.deltas():
            pass
        return self.completions

    def report(self, index: int) -> None:
        """Called by the engine's thread after each step that completion `index` took part in."""
        completion = self.completions[index]
        if completion.ending == "not finite":
            self.end(HttpError(500, NOT_FINITE))
        elif self._streamed:
            self._send((index, completion.take()))
        elif completion.ending:
            self._send((index, Delta("", [], completion.ending)))

    def end(self, reason: HttpError) -> None:
        for completion in self.completions:
            completion.abandoned = True
        self._send(reason)

    def _send(self, update: tuple[int, Delta] | HttpError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)


class RequestQueue:
    """The HTTP thread calls `submit`, and the engine's thread `step` and `close`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inbox: queue.SimpleQueue[PendingRequest] = queue.SimpleQueue()
        self._open: dict[asyncio.Task[None], PendingRequest] = {}
        self._owners: dict[Completion, tuple[PendingRequest, int]] = {}
        self._closed = False

    @property
    def load(self) -> int:
        """How many completions are queued or running."""
        return sum(not c.over for pending in self._open.values() for c in pending.completions)

    def submit(
        self, completions: list[Completion], streamed: bool, client_gone: Coroutine[Any, Any, None]
    ) -> PendingRequest:
        """Queue a request. It counts toward the capacity until done or `client_gone` returns."""
        pending, watch = PendingRequest(completions, streamed), asyncio.create_task(client_gone)
        full = self.load + len(completions) > self._capacity
        self._open[watch] = pending
        watch.add_done_callback(
            lambda _: self._open.pop(watch).end(HttpError(400, "the client disconnected"))
        )
        if full:
            error = HttpError(429, f"the request queue of {self._capacity} is full; try again")
            pending.end(error)
            raise error
        self._inbox.put(pending)
        return pending

    def step(self, engine: Engine) -> None:
        """Add new requests to the engine and run one step. When idle, wait briefly for one."""
        with contextlib.suppress(queue.Empty):
            while True:
                pending = self._inbox.get(block=not engine.load, timeout=IDLE_WAIT_S)
                self._owners |= {c: (pending, index) for index, c in enumerate(pending.completions)}
                engine.add(pending.completions)
        if self._closed:
            self.close()
        for completion in engine.step():
            pending, index = self._owners[completion]
            if not completion.abandoned:
                pending.report(index)
        self._owners = {c: owner for c, owner in self._owners.items() if not c.over}

    def close(self) -> None:
        """Fail all unfinished requests with a 503, and any that arrive later."""
        self._closed = True
        for pending, _ in self._owners.values():
            pending.end(HttpError(503, "the server is stopping"))
