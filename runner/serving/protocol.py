"""What the protocols share: parsing a request, and checking it against the server's limits."""

import codecs
import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from runner.config.generate import ServeConfig
from runner.errors import InputError
from runner.generation.chat import Chat
from runner.generation.codec import Codec
from runner.generation.completion import Completion, completions
from runner.generation.options import Options
from runner.serving.http_error import HttpError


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
            raise HttpError(400, f"{unknown} is not supported; use {', '.join(cls.model_fields)}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise HttpError(400, f"{first['loc'][0]}: {first['msg']}") from error


@dataclass(frozen=True)
class Admission:
    """Turns a request's prompts into completions, within the server's limits."""

    codec: Codec
    limits: ServeConfig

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
        length_key: str,
        length_given: bool,
        copies: int = 1,
        begin: bool = False,
    ) -> list[Completion]:
        """An explicit length that doesn't fit is refused. The default length is shortened."""
        most = min(self.limits.max_prompts, self.limits.max_queue)
        if not 1 <= len(prompts) * copies <= most:
            raise HttpError(400, f"ask for 1 to {most} completions, not {len(prompts) * copies}")
        if length_given and options.max_tokens > self.limits.max_tokens:
            raise HttpError(400, f"{length_key} may be {self.limits.max_tokens} at most")
        options = replace(options, max_tokens=min(options.max_tokens, self.limits.max_tokens))
        encoded = [self._encode(number, prompt, begin) for number, prompt in enumerate(prompts, 1)]
        longest = max(encoded, key=len)
        if length_given and options.max_tokens > (room := self.codec.room_after(longest)):
            raise HttpError(
                400,
                f"{length_key} may be {room} at most after a prompt of {len(longest)} tokens, "
                f"as the model has {self.codec.context} positions",
            )
        total = sum(len(ids) + options.max_tokens for ids in encoded) * copies
        if total > self.limits.max_request_tokens:
            raise HttpError(
                400,
                f"prompts and completions come to {total} tokens, and one request may have "
                f"{self.limits.max_request_tokens}; split it",
            )
        repeated = (ids for ids in encoded for _ in range(copies))
        seed = secrets.randbits(64) if seed is None else seed
        return list(completions(self.codec, repeated, options, seed))

    def _encode(self, number: int, prompt: str | list[int], begin: bool) -> list[int]:
        try:
            if isinstance(prompt, str):
                return self.codec.encode(prompt, begin=begin)
            return self.codec.checked(prompt)
        except InputError as error:
            raise HttpError(400, f"prompt {number}: {error}") from error
