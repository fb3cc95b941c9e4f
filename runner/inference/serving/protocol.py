"""What the protocols share: errors, parsing a request, the server's limits, and access to it."""

import codecs
import functools
import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from runner.config.generate import ServeConfig
from runner.errors import InputError, first_invalid
from runner.inference.chat import Chat
from runner.inference.codec import Codec, PromptTooLongError
from runner.inference.completion import Completion, completions
from runner.inference.options import Options
from runner.tokenizers.generation_config import DecodingDefaults

LONGEST_MESSAGE = 800  # enough to list a request's fields
CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
TOO_LONG = "context_length_exceeded"  # the code by which OpenAI's clients know to shorten a prompt
# Not a config key, as those show in the list of processes and are saved with runs.
TOKEN_VARIABLE = "LOCKSTEP_SERVE_TOKEN"


class HttpError(Exception):
    """As in OpenAI's API, `param` is the field at fault, and `code` is for programs to match."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.code = code or CODES.get(status) or ("invalid_value" if param else None)

    def body(self) -> dict[str, object]:
        """Megatron's client reads `message`, and OpenAI's reads `error`."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message, param = str(self)[:LONGEST_MESSAGE], self.param and self.param[:LONGEST_MESSAGE]
        error = {"message": message, "type": kind, "param": param, "code": self.code}
        return {"message": message, "error": error}


class Body(BaseModel):
    """A request's JSON body. Unknown fields are refused, and `null` means the default."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(raw.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise HttpError(400, f"the body isn't JSON: {error}") from error
        if not isinstance(fields, dict):
            raise HttpError(400, "the body must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        if unknown := next((name for name in given if name not in cls.model_fields), None):
            message = f"{unknown:.60} is not supported; use {', '.join(cls.model_fields)}"
            raise HttpError(400, message, unknown, "unknown_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name, _, reason = first_invalid(error, depth=1)
            code = _error_code(error.errors()[0]["type"])
            raise HttpError(400, f"{name}: {reason}", name, code) from error

    def first_given(self, *names: str) -> str | None:
        return next((name for name in names if name in self.model_fields_set), None)


def _error_code(kind: str) -> str:
    """OpenAI's name for a kind of pydantic's errors."""
    if kind == "missing":
        return "missing_required_parameter"
    return "invalid_type" if kind.endswith("_type") else "invalid_value"


@dataclass(frozen=True)
class Admission:
    """Turns a request's prompts into completions, within the server's limits."""

    codec: Codec
    limits: ServeConfig
    defaults: DecodingDefaults  # the model's, for what a request leaves out

    @functools.cached_property
    def chat(self) -> Chat:
        """Raises an `InputError` if the model can't chat."""
        return Chat(self.codec)

    def accept(
        self,
        prompts: Sequence[str | list[int]],
        options: Options,
        seed: int | None,
        *,
        prompt_key: str,
        length_key: str | None,
        copies: int = 1,
        begin: bool = False,
    ) -> list[Completion]:
        """A length that doesn't fit is refused if given, as `length_key`, and else shortened."""
        limits, count = self.limits, len(prompts) * copies
        most = min(limits.max_prompts, limits.max_queue)
        if not 1 <= count <= most:
            message = f"ask for 1 to {most} completions, not {count}"
            raise HttpError(400, message, "n" if copies > 1 else prompt_key)
        encoded = [
            self._encode(prompt, begin, prompt_key, number)
            for number, prompt in enumerate(prompts, 1)
        ]
        prompt_tokens = sum(map(len, encoded)) * copies
        length = self.codec.context if options.max_tokens is None else options.max_tokens
        if length_key:
            self._check_length(length, length_key, max(encoded, key=len))
        else:
            share = max(1, (limits.max_request_tokens - prompt_tokens) // count)
            length = min(length, limits.max_tokens or length, share)
        if (total := prompt_tokens + length * count) > limits.max_request_tokens:
            raise HttpError(
                400,
                f"prompts and completions come to {total} tokens, and one request may have "
                f"{limits.max_request_tokens}; split it",
                prompt_key,
            )
        repeated = (ids for ids in encoded for _ in range(copies))
        seed = secrets.randbits(64) if seed is None else seed
        return list(completions(self.codec, repeated, options.limited_to(length), seed))

    def _check_length(self, length: int, key: str, prompt: list[int]) -> None:
        if length > (self.limits.max_tokens or length):
            raise HttpError(400, f"{key} may be {self.limits.max_tokens} at most", key)
        if length > (room := self.codec.room_after(prompt)):
            raise HttpError(
                400,
                f"{key} may be {room} at most after a prompt of {len(prompt)} tokens, "
                f"as the model has {self.codec.context} positions",
                key,
                TOO_LONG,
            )

    def _encode(self, prompt: str | list[int], begin: bool, key: str, number: int) -> list[int]:
        try:
            if isinstance(prompt, str):
                return self.codec.encode(prompt, begin=begin)
            return self.codec.checked(prompt)
        except InputError as error:
            code = TOO_LONG if isinstance(error, PromptTooLongError) else None
            raise HttpError(400, f"prompt {number}: {error}", key, code) from error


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
