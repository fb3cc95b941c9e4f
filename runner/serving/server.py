"""The server's life: uvicorn in a thread, and decoding in the caller's."""

import logging
import math
import threading
import time
from collections.abc import Callable

import uvicorn

from runner.errors import RunError
from runner.generation.engine import Engine
from runner.serving.access import access_token, listen, url_of
from runner.serving.app import ROUTES, create_app
from runner.serving.protocol import Intake
from runner.serving.request_queue import RequestQueue

log = logging.getLogger(__name__)

# After the grace time, this long for last replies to reach slow clients.
LAST_WORDS_S = 2


def serve(engine: Engine, intake: Intake, model: str, stopping: Callable[[], bool]) -> None:
    """Answer requests until `stopping`, then give those under way `serve.grace_s` to finish."""
    limits = intake.limits
    request_queue = RequestQueue(limits.max_queue)
    settings = uvicorn.Config(
        create_app(request_queue, intake, model, access_token()),
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=math.ceil(limits.grace_s) + LAST_WORDS_S,
    )
    server, deadline = uvicorn.Server(settings), math.inf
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
                request_queue.work(engine)
        finally:
            request_queue.close()
            asked_to, server.should_exit = server.should_exit, True
            thread.join(LAST_WORDS_S)
    if not asked_to:
        raise RunError("the HTTP server ended by itself")
    log.info("stopped")
