"""Where the thread that speaks HTTP meets the thread that decodes."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from runner.generation.completion import NOT_FINITE, Completion, Delta
from runner.generation.engine import Engine
from runner.serving.http_error import HttpError

# How long an idle decoding thread sleeps before it looks for a stop signal.
NAP_S = 0.2


class PendingRequest:
    """The completions of one request."""

    def __init__(self, completions: list[Completion], streamed: bool) -> None:
        self.completions, self._streamed = completions, streamed
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Delta] | HttpError] = asyncio.Queue()

    async def pieces(self) -> AsyncIterator[tuple[int, Delta]]:
        """What is new, by completion, until all have ended."""
        left = len(self.completions)
        while left:
            if isinstance(news := await self._news.get(), HttpError):
                raise news
            left -= news[1].ending is not None
            yield news

    async def done(self) -> list[Completion]:
        async for _ in self.pieces():
            pass
        return self.completions

    def report(self, index: int) -> None:
        """Called by the decoding thread after each step that completion `index` took part in."""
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

    def _send(self, news: tuple[int, Delta] | HttpError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


class RequestQueue:
    """The HTTP thread calls `submit`, and the decoding thread `work` and `close`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inbox: queue.SimpleQueue[PendingRequest] = queue.SimpleQueue()
        self._open: dict[asyncio.Task[None], PendingRequest] = {}
        self._owners: dict[Completion, tuple[PendingRequest, int]] = {}
        self._closed = False

    @property
    def load(self) -> int:
        """How many completions are waiting or under way."""
        return sum(not c.over for pending in self._open.values() for c in pending.completions)

    def submit(
        self, completions: list[Completion], streamed: bool, client_gone: Coroutine[Any, Any, None]
    ) -> PendingRequest:
        """Queue an order, which holds its place until it is done or `client_gone` returns."""
        pending, watch = PendingRequest(completions, streamed), asyncio.create_task(client_gone)
        full = self.load + len(completions) > self._capacity
        self._open[watch] = pending
        watch.add_done_callback(
            lambda _: self._open.pop(watch).end(HttpError(400, "the client left"))
        )
        if full:
            pending.end(
                refusal := HttpError(429, f"the queue of {self._capacity} is full; try again")
            )
            raise refusal
        self._inbox.put(pending)
        return pending

    def work(self, engine: Engine) -> None:
        """Take in new orders and run one step, or sleep a little if there is nothing to do."""
        with contextlib.suppress(queue.Empty):
            while True:
                pending = self._inbox.get(block=not engine.load, timeout=NAP_S)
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
        """Turn away what isn't done, and whatever comes later."""
        self._closed = True
        for pending, _ in self._owners.values():
            pending.end(HttpError(503, "the server is stopping"))
