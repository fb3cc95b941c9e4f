"""The HTTP server: uvicorn in a background thread, and the engine in the calling thread.

HTTP thread                                    engine's thread
parse the body, and make its `Completion`s
`RequestQueue.submit`                     ->   `RequestQueue.step` adds them to the engine
`PendingRequest.deltas` or `done`         <-   `PendingRequest.report`, after each step
the client has its reply, or is gone      ->   they are abandoned, which frees their slots
"""

import asyncio
import contextlib
import json
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from runner.errors import RunError
from runner.inference.completion import NOT_FINITE, Completion, Delta
from runner.inference.engine import Engine
from runner.inference.serving.megatron import MegatronRequest
from runner.inference.serving.openai import ChatRequest, CompletionRequest, OpenAiRequest, Reply
from runner.inference.serving.protocol import (
    Admission,
    HttpError,
    access_token,
    check_access,
    listen,
    url_of,
)

log = logging.getLogger(__name__)

# After `serve.grace_s`, the last replies get this long to reach slow clients.
FLUSH_S = 2
# An idle server pings its ranks this often, so that /health notices one that has frozen.
PING_EVERY_S = 1
BODY_TIMEOUT_S = 30
ROUTES = "PUT /api, POST /v1/completions and /v1/chat/completions, GET /v1/models and GET /health"
# How long the engine's thread waits for a request before it checks for a stop signal.
IDLE_WAIT_S = 0.2


def serve(engine: Engine, admission: Admission, model: str, stopping: Callable[[], bool]) -> None:
    """Answer requests until `stopping`, then give those in flight `serve.grace_s` to finish."""
    limits = admission.limits
    request_queue = RequestQueue(limits.max_queue)
    settings = uvicorn.Config(
        _create_app(request_queue, admission, model, access_token(), engine.waiting_s),
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=math.ceil(limits.grace_s) + FLUSH_S,
    )
    server, deadline, next_ping = uvicorn.Server(settings), math.inf, 0.0
    with listen(limits) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        log.info("serving %s at %s\n  %s", model, url_of(listener), ROUTES)
        thread.start()
        try:
            while thread.is_alive():
                if stopping() and not server.should_exit:
                    server.should_exit, deadline = True, time.monotonic() + limits.grace_s
                if time.monotonic() >= deadline:
                    request_queue.close()
                request_queue.step(engine)
                if not engine.load and time.monotonic() >= next_ping:
                    engine.ping()
                    next_ping = time.monotonic() + PING_EVERY_S
        finally:
            request_queue.close()
            was_stopping, server.should_exit = server.should_exit, True
            thread.join(FLUSH_S)
    if not was_stopping:
        raise RunError("the HTTP server ended by itself")
    log.info("stopped")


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

    async def done(self) -> None:
        async for _ in self.deltas():
            pass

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


def _create_app(
    request_queue: RequestQueue,
    admission: Admission,
    model: str,
    token: str,
    waiting_s: Callable[[], float],
) -> FastAPI:
    """Tokenizing and serializing run in threads, so that a large request doesn't block others.

    `waiting_s` tells how long the engine has been waiting for the ranks.
    """
    app = FastAPI(
        openapi_url=None,
        exception_handlers={HttpError: _error_response, HTTPException: _error_response},
    )
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "lockstep"}
    card["max_model_len"] = admission.codec.context
    max_bytes = admission.limits.max_body_bytes

    async def guard(request: Request) -> None:
        check_access(request.headers, token)

    @app.get("/health")
    async def health() -> Response:
        if (waited := waiting_s()) <= admission.limits.health_timeout_s:
            return JSONResponse({"status": "ok", "queue": request_queue.load})
        error = HttpError(
            503,
            f"a rank hasn't answered for {waited:.0f} s. If a forward pass can take that long, "
            "raise serve.health_timeout_s",
        )
        status = {"status": "stalled", "queue": request_queue.load}
        return JSONResponse(status | error.body(), error.status)

    @app.get("/v1/models", dependencies=[Depends(guard)])
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=[Depends(guard)])
    async def one_model(name: str) -> Response:
        if name != model:
            raise HttpError(
                404, f"the one model is {model}, not {name}", "model", "model_not_found"
            )
        return JSONResponse(card)

    @app.put("/api", dependencies=[Depends(guard)])
    async def megatron(request: Request) -> Response:
        body = MegatronRequest.parse(await _body(request, max_bytes))
        completions = await asyncio.to_thread(body.completions, admission)
        await request_queue.submit(completions, False, _disconnected(request)).done()
        return await asyncio.to_thread(lambda: JSONResponse(body.reply(completions)))

    @app.post("/v1/completions", dependencies=[Depends(guard)])
    async def text(request: Request) -> Response:
        return await openai(CompletionRequest.parse(await _body(request, max_bytes)), request)

    @app.post("/v1/chat/completions", dependencies=[Depends(guard)])
    async def chat(request: Request) -> Response:
        return await openai(ChatRequest.parse(await _body(request, max_bytes)), request)

    async def openai(body: OpenAiRequest, request: Request) -> Response:
        completions = await asyncio.to_thread(body.completions, admission)
        pending = request_queue.submit(completions, body.stream, _disconnected(request))
        reply = body.reply(completions, model)
        if body.stream:
            events = _events(pending, reply, body.stream_options.get("include_usage", False))
            return StreamingResponse(events, media_type="text/event-stream")
        await pending.done()
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole()))

    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large = HttpError(413, f"the body may have {limit} bytes at most")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise HttpError(408, f"the body didn't arrive within {BODY_TIMEOUT_S} s") from error
    return bytes(body)


async def _disconnected(request: Request) -> None:
    """Return when the client has disconnected, or has received its reply."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _events(pending: PendingRequest, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(data: object) -> str:
        return f"data: {json.dumps(data)}\n\n"

    for chunk in reply.opening_chunks():
        yield event(chunk)
    try:
        async for index, delta in pending.deltas():
            yield event(reply.chunk(index, delta))
        if with_usage:
            yield event(reply.usage())
    except HttpError as error:  # too late for a status code, so it becomes an event
        yield event(error.body())
    yield "data: [DONE]\n\n"


async def _error_response(_: Request, error: HttpError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"{error.detail}; the routes are {ROUTES}")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body(), error.status, headers.get(error.status))
