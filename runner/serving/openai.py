"""OpenAI's `POST /v1/completions`."""

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from runner.generation.completion import Completion, Delta
from runner.generation.options import Options
from runner.serving.http_error import HttpError
from runner.serving.protocol import Admission, Body

Ids = Annotated[list[int], Field(fail_fast=True)]
Prompts = Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Zero = Annotated[float, Field(ge=0, le=0)]


class CompletionRequest(Body):
    model: str = ""  # there is one model, and any name means it
    prompt: str | Ids | Prompts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    n: Annotated[int, Field(ge=1, lt=1 << 31)] = 1
    stop: Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | Stop = []
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    user: str = ""
    # Many clients always send these, so their no-op values are accepted.
    best_of: Literal[1] = 1
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and not isinstance(next(iter(self.prompt), 0), int)
        prompts: Any = self.prompt if several else [self.prompt]
        return list(prompts)

    def completions(self, admission: Admission) -> list[Completion]:
        scores_prompt = self.echo and self.logprobs is not None
        if scores_prompt and admission.codec.has_encoder:
            raise HttpError(400, "an encoder doesn't score its prompt; leave out echo or logprobs")
        options = Options(
            self.max_tokens,
            self.temperature,
            self.top_k if self.top_p else 1,
            self.top_p,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            score_prompt=scores_prompt,
            alternatives=self.logprobs or 0,
        )
        given = "max_tokens" in self.model_fields_set
        return admission.accept(
            self.prompts,
            options,
            self.seed,
            length_key="max_tokens",
            length_given=given,
            copies=self.n,
        )


class Reply:
    """Formats a request's completions as OpenAI's choices, all at once or as streamed chunks."""

    def __init__(self, request: CompletionRequest, completions: list[Completion], model: str):
        self._request, self._completions = request, completions
        self._codec = completions[0].codec
        self._prompts = [
            prompt if isinstance(prompt, str) else self._codec.decode(prompt)
            for prompt in request.prompts
        ]
        self._offsets: dict[int, int] = {}  # by choice: the character offset of its next token
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> dict[str, object]:
        choices = [self._choice(index, c.take()) for index, c in enumerate(self._completions)]
        return self.usage() | {"choices": choices}

    def chunk(self, index: int, delta: Delta) -> dict[str, object]:
        return {**self._head, "choices": [self._choice(index, delta)]}

    def usage(self) -> dict[str, object]:
        prompt = sum(len(c.prompt) for c in self._completions[:: self._request.n])
        new = sum(len(c.scores) for c in self._completions)
        usage = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {**self._head, "choices": [], "usage": usage}

    def _choice(self, index: int, delta: Delta) -> dict[str, object]:
        prompt = self._prompts[index // self._request.n]
        echoes = self._request.echo and index not in self._offsets
        self._offsets.setdefault(index, 0 if echoes else len(prompt))
        wanted = self._request.logprobs is not None
        return {
            "index": index,
            "text": prompt + delta.text if echoes else delta.text,
            "logprobs": self._logprobs(index, delta, echoes) if wanted else None,
            "finish_reason": delta.ending,
        }

    def _logprobs(self, index: int, delta: Delta, echoes: bool) -> dict[str, object]:
        completion, text_of = self._completions[index], self._codec.token_text
        scores = completion.prompt_scores + delta.scores if echoes else delta.scores
        unscored = completion.prompt[:1] if echoes else []  # the first token has no score
        tokens = [text_of(token) for token in (*unscored, *(score.token for score in scores))]
        *offsets, self._offsets[index] = itertools.accumulate(
            map(len, tokens), initial=self._offsets[index]
        )
        tops: list[dict[str, float]] = [{} for _ in scores]
        for top, score in zip(tops, scores, strict=True):
            for token, logprob in (*score.alternatives, score[:2]):
                top.setdefault(text_of(token), logprob)  # parts of characters may look alike
        gap: list[Any] = [None] * len(unscored)
        return {
            "tokens": tokens,
            "token_logprobs": gap + [score.logprob for score in scores],
            "top_logprobs": gap + tops,
            "text_offset": offsets,
        }
