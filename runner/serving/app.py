"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from runner.serving.access import check_access
from runner.serving.http_error import HttpError
from runner.serving.megatron import MegatronRequest
from runner.serving.openai import CompletionRequest, Reply
from runner.serving.protocol import Intake
from runner.serving.request_queue import PendingRequest, RequestQueue

BODY_TIMEOUT_S = 30
ROUTES = "PUT /api, POST /v1/completions, GET /v1/models and GET /health"


def create_app(request_queue: RequestQueue, intake: Intake, model: str, token: str) -> FastAPI:
    """What takes time in proportion to a request runs in a thread, so that others go on."""
    app = FastAPI(openapi_url=None, exception_handlers={HttpError: _refuse, HTTPException: _refuse})
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "lockstep"}
    max_bytes = intake.limits.max_body_bytes

    async def guard(request: Request) -> None:
        check_access(request.headers, token)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "queue": request_queue.load})

    @app.get("/v1/models", dependencies=[Depends(guard)])
    async def models() -> Response:
        context = {"max_model_len": intake.codec.context}
        return JSONResponse({"object": "list", "data": [card | context]})

    @app.put("/api", dependencies=[Depends(guard)])
    async def megatron(request: Request) -> Response:
        asked = MegatronRequest.parse(await _body(request, max_bytes))
        completions = await asyncio.to_thread(asked.completions, intake)
        done = await request_queue.submit(completions, False, _gone(request)).done()
        return await asyncio.to_thread(lambda: JSONResponse(asked.reply(done)))

    @app.post("/v1/completions", dependencies=[Depends(guard)])
    async def openai(request: Request) -> Response:
        asked = CompletionRequest.parse(await _body(request, max_bytes))
        completions = await asyncio.to_thread(asked.completions, intake)
        pending = request_queue.submit(completions, asked.stream, _gone(request))
        reply = Reply(asked, completions, model)
        if asked.stream:
            events = _events(pending, reply, asked.stream_options.get("include_usage", False))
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


async def _gone(request: Request) -> None:
    """Returns when the client has left, or has had its reply."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _events(pending: PendingRequest, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(data: object) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        async for index, piece in pending.pieces():
            yield event(reply.chunk(index, piece))
        if with_usage:
            yield event(reply.usage())
    except HttpError as refusal:  # the status has been sent
        yield event(refusal.body())
    yield "data: [DONE]\n\n"


async def _refuse(_: Request, error: HttpError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(error.status_code, f"{error.detail}; the routes are {ROUTES}")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body(), error.status, headers.get(error.status))
