"""The listening socket, and authentication of clients."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from runner.config.generate import ServeConfig
from runner.errors import InputError
from runner.inference.serving.protocol import HttpError

# Not a config key, as those show in the list of processes and are saved with runs.
TOKEN_VARIABLE = "LOCKSTEP_SERVE_TOKEN"


def access_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def access_problems(config: ServeConfig) -> Iterator[str]:
    if not is_loopback(config.host) and not access_token():
        yield (
            f"serve.host={config.host} lets other machines connect, so it needs a token: set the "
            f"environment variable {TOKEN_VARIABLE} to a secret, or use serve.host=127.0.0.1"
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(config: ServeConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"can't listen on serve.host={config.host} serve.port={config.port} ({error}); "
            "pick another, or serve.port=0 for any free port"
        ) from error
    # Connections inherit this. With Nagle's algorithm, the second write of a reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def check_access(headers: Mapping[str, str], token: str) -> None:
    if token:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
        if scheme.lower() != "bearer" or not same:
            raise HttpError(401, "send the server's token as `Authorization: Bearer TOKEN`")
    # Against DNS rebinding: a web page can point its name at loopback, but Host then shows it.
    elif not is_loopback(_host_name(headers.get("host", "localhost"))):
        raise HttpError(403, f"use the name localhost, or start the server with {TOKEN_VARIABLE}")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
