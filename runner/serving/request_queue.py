"""Where the thread that speaks HTTP meets the thread that decodes."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from runner.generation.completion import NOT_FINITE, Completion, Piece
from runner.generation.engine import Engine
from runner.serving.http_error import Refusal

# How long an idle decoding thread sleeps before it looks for a stop signal.
NAP_S = 0.2


class Order:
    """The completions of one request."""

    def __init__(self, completions: list[Completion], streamed: bool) -> None:
        self.completions, self._streamed = completions, streamed
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Piece] | Refusal] = asyncio.Queue()

    async def pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        """What is new, by completion, until all have ended."""
        left = len(self.completions)
        while left:
            if isinstance(news := await self._news.get(), Refusal):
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
            self.end(Refusal(500, NOT_FINITE))
        elif self._streamed:
            self._send((index, completion.take()))
        elif completion.ending:
            self._send((index, Piece("", [], completion.ending)))

    def end(self, reason: Refusal) -> None:
        for completion in self.completions:
            completion.abandoned = True
        self._send(reason)

    def _send(self, news: tuple[int, Piece] | Refusal) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


class Desk:
    """The HTTP thread calls `submit`, and the decoding thread `work` and `close`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inbox: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._open: dict[asyncio.Task[None], Order] = {}
        self._owners: dict[Completion, tuple[Order, int]] = {}
        self._closed = False

    @property
    def load(self) -> int:
        """How many completions are waiting or under way."""
        return sum(not c.over for order in self._open.values() for c in order.completions)

    def submit(
        self, completions: list[Completion], streamed: bool, client_gone: Coroutine[Any, Any, None]
    ) -> Order:
        """Queue an order, which holds its place until it is done or `client_gone` returns."""
        order, watch = Order(completions, streamed), asyncio.create_task(client_gone)
        full = self.load + len(completions) > self._capacity
        self._open[watch] = order
        watch.add_done_callback(
            lambda _: self._open.pop(watch).end(Refusal(400, "the client left"))
        )
        if full:
            order.end(refusal := Refusal(429, f"the queue of {self._capacity} is full; try again"))
            raise refusal
        self._inbox.put(order)
        return order

    def work(self, engine: Engine) -> None:
        """Take in new orders and run one step, or sleep a little if there is nothing to do."""
        with contextlib.suppress(queue.Empty):
            while True:
                order = self._inbox.get(block=not engine.load, timeout=NAP_S)
                self._owners |= {c: (order, index) for index, c in enumerate(order.completions)}
                engine.add(order.completions)
        if self._closed:
            self.close()
        for completion in engine.step():
            order, index = self._owners[completion]
            if not completion.abandoned:
                order.report(index)
        self._owners = {c: owner for c, owner in self._owners.items() if not c.over}

    def close(self) -> None:
        """Turn away what isn't done, and whatever comes later."""
        self._closed = True
        for order, _ in self._owners.values():
            order.end(Refusal(503, "the server is stopping"))
