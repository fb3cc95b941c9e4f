"""Running the server: uvicorn in a background thread, and the engine in the calling thread."""

import logging
import math
import threading
import time
from collections.abc import Callable

import uvicorn

from runner.errors import RunError
from runner.inference.ranks import DistributedEngine
from runner.inference.serving.access import access_token, listen, url_of
from runner.inference.serving.app import ROUTES, create_app
from runner.inference.serving.protocol import Admission
from runner.inference.serving.request_queue import RequestQueue

log = logging.getLogger(__name__)

# After `serve.grace_s`, the last replies get this long to reach slow clients.
FLUSH_S = 2
# An idle server pings its ranks this often, so that /health notices one that has frozen.
PING_EVERY_S = 1


def serve(
    engine: DistributedEngine, admission: Admission, model: str, stopping: Callable[[], bool]
) -> None:
    """Answer requests until `stopping`, then give those in flight `serve.grace_s` to finish."""
    limits = admission.limits
    request_queue = RequestQueue(limits.max_queue)
    settings = uvicorn.Config(
        create_app(request_queue, admission, model, access_token(), engine.waiting_s),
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
