"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from runner.inference.serving.access import check_access
from runner.inference.serving.megatron import MegatronRequest
from runner.inference.serving.openai import ChatRequest, CompletionRequest, OpenAiRequest, Reply
from runner.inference.serving.protocol import Admission, HttpError
from runner.inference.serving.request_queue import PendingRequest, RequestQueue

BODY_TIMEOUT_S = 30
ROUTES = "PUT /api, POST /v1/completions and /v1/chat/completions, GET /v1/models and GET /health"


def create_app(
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
        done = await request_queue.submit(completions, False, _disconnected(request)).done()
        return await asyncio.to_thread(lambda: JSONResponse(body.reply(done)))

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
