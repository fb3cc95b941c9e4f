"""OpenAI's `POST /v1/completions` and `/v1/chat/completions`: each a request and its reply."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PrivateAttr

from runner.errors import InputError
from runner.inference.completion import Completion, Delta
from runner.inference.options import Options
from runner.inference.serving.call_formats import CallFormat, call_format
from runner.inference.serving.protocol import Admission, Body, HttpError
from runner.inference.serving.reply_parser import ReplyFormat, ReplyParser
from runner.inference.serving.tools import checked_schemas, required_names
from runner.tokenizers.chat_dialect import END_THINK
from runner.tokenizers.chat_template import ChatTemplate, opened_reasoning
from runner.tokenizers.generation_config import Probability
from runner.tokenizers.messages import Conversation, checked_conversation

Ids = Annotated[list[int], Field(fail_fast=True)]
Prompts = Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Zero = Annotated[float, Field(ge=0, le=0)]
Length = Annotated[int, Field(ge=1)]
REASONING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name, and DeepSeek's


def _no_functions(functions: list[Any]) -> list[Any]:
    if functions:
        raise ValueError("this older form is not supported; send them as tools")
    return functions


class OpenAiRequest(Body, ABC):
    """The fields of both routes."""

    model: str = ""  # there is one model, and any name means it
    # None stands for the model's own value.
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    n: Annotated[int, Field(ge=1, lt=1 << 31)] = 1
    stop: Annotated[list[Stop], Field(max_length=16, fail_fast=True)] | Stop = []
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool] = {}
    user: str = ""
    # Many clients always send these, so their no-op values are accepted.
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    @abstractmethod
    def completions(self, admission: Admission) -> list[Completion]: ...

    @abstractmethod
    def reply(self, completions: list[Completion], model: str) -> "Reply": ...

    def options(self, admission: Admission, max_tokens: int | None) -> Options:
        top_k = 1 if self.top_p == 0 else self.top_k
        options = Options.sampling(admission.defaults, self.temperature, top_k, self.top_p)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return replace(
            options,
            max_tokens=max_tokens,
            min_p=options.min_p if self.min_p is None else self.min_p,
            repetition_penalty=self.repetition_penalty or options.repetition_penalty,
            stop=stop or options.stop,
        )


class Reply(ABC):
    """Formats a request's completions as OpenAI's choices, all at once or as streamed chunks."""

    def __init__(
        self, completions: list[Completion], copies: int, model: str, kind: str, id_prefix: str
    ) -> None:
        self.completions, self._copies = completions, copies
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> dict[str, object]: ...

    def whole(self) -> dict[str, object]:
        choices = [self.choice(index, c.take()) for index, c in enumerate(self.completions)]
        return self.usage() | {"choices": choices}

    def opening_chunks(self) -> list[dict[str, object]]:
        """What a stream begins with."""
        return []

    def chunk(self, index: int, delta: Delta) -> dict[str, object]:
        return {**self._head, "choices": [self.choice(index, delta)]}

    def usage(self) -> dict[str, object]:
        prompt = sum(len(c.prompt) for c in self.completions[:: self._copies])
        new = sum(len(c.scores) for c in self.completions)
        usage = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {**self._head, "choices": [], "usage": usage}


class CompletionRequest(OpenAiRequest):
    prompt: str | Ids | Prompts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and not isinstance(next(iter(self.prompt), 0), int)
        prompts: Any = self.prompt if several else [self.prompt]
        return list(prompts)

    def completions(self, admission: Admission) -> list[Completion]:
        scores_prompt = self.echo and self.logprobs is not None
        if scores_prompt and not admission.codec.format.continues_prompt:
            message = "an encoder doesn't score its prompt; leave out echo or logprobs"
            raise HttpError(400, message, "echo")
        options = replace(
            self.options(admission, self.max_tokens),
            score_prompt=scores_prompt,
            alternatives=self.logprobs or 0,
        )
        return admission.accept(
            self.prompts,
            options,
            self.seed,
            prompt_key="prompt",
            length_key=self.first_given("max_tokens"),
            copies=self.n,
        )

    def reply(self, completions: list[Completion], model: str) -> Reply:
        return TextReply(self, completions, model)


class TextReply(Reply):
    def __init__(self, request: CompletionRequest, completions: list[Completion], model: str):
        super().__init__(completions, request.n, model, "text_completion", "cmpl")
        self._request = request
        self._codec = completions[0].codec
        self._prompts = [
            prompt if isinstance(prompt, str) else self._codec.decode(prompt)
            for prompt in request.prompts
        ]
        self._offsets: dict[int, int] = {}  # by choice: the character offset of its next token

    def choice(self, index: int, delta: Delta) -> dict[str, object]:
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
        completion, text_of = self.completions[index], self._codec.token_text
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


class ChatRequest(OpenAiRequest):
    messages: list[Any]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None  # the newer name
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    # For the chat template, under the names that `transformers` and vLLM use.
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    reasoning_effort: str | None = None
    # Many clients always send these, so their no-op values are accepted.
    response_format: dict[Literal["type"], Literal["text"]] = {}
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = []
    functions: Annotated[list[Any], AfterValidator(_no_functions)] = []
    function_call: Literal["none", "auto"] = "none"
    # These change no reply.
    store: bool = False
    metadata: dict[str, Any] = {}
    prediction: dict[str, Any] = {}
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""

    _format: ReplyFormat = PrivateAttr()  # `completions` finds it, for `reply`

    def completions(self, admission: Admission) -> list[Completion]:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "max_tokens and max_completion_tokens differ; send one of them"
            raise HttpError(400, message, "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs", "top_logprobs")
        try:
            prompt, self._format = self._prompt(admission.chat.template)
        except InputError as error:
            raise HttpError(400, f"messages: {error}", "messages") from error
        length = self.max_tokens or self.max_completion_tokens
        options = replace(self.options(admission, length), alternatives=self.top_logprobs)
        if calls := self._format.calls:
            options = replace(options, stop=options.stop + calls.ends)
        is_begun = self.continue_final_message or bool(self._format.forced)
        return admission.accept(
            [prompt],
            admission.chat.for_reply(options, is_begun=is_begun),
            self.seed,
            prompt_key="messages",
            length_key=self.first_given("max_tokens", "max_completion_tokens"),
            copies=self.n,
        )

    def reply(self, completions: list[Completion], model: str) -> Reply:
        return ChatReply(self, completions, model, self._format)

    def _prompt(self, template: ChatTemplate) -> tuple[list[int], ReplyFormat]:
        """The prompt, and how to read what follows it."""
        schemas = checked_schemas(self.tools)
        required = required_names(self.tool_choice, schemas)
        continues, opens_turn = self.continue_final_message, self.add_generation_prompt
        opens_turn = not continues if opens_turn is None else opens_turn
        if required and not opens_turn:
            message = "tool_choice can require a call only in a new turn, after a generation prompt"
            raise HttpError(400, message, "tool_choice")
        conversation = checked_conversation(
            self.messages,
            None if self.tool_choice == "none" else self.tools,
            {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs,
        )
        calls = _call_format(template, conversation) if conversation.tools else None
        opening = calls.opening(required) if calls and required else ""
        ids = template.prompt(
            conversation,
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            opening=opening,
        )
        given = (
            conversation.messages[-1]["content"]
            if continues
            else opened_reasoning(template.tokenizer, ids)
        )
        return ids, ReplyFormat(
            has_reasoning=template.has_reasoning,
            calls=calls,
            schemas={name: schemas[name] for name in required or schemas},
            parallel_calls=self.parallel_tool_calls,
            given=given,
            forced=opening.rpartition(END_THINK)[2].lstrip(),
        )


def _call_format(template: ChatTemplate, conversation: Conversation) -> CallFormat:
    try:
        return call_format(template, conversation.variables)
    except InputError as error:
        raise HttpError(400, f"tools: {error}", "tools") from error


class ChatReply(Reply):
    def __init__(
        self, request: ChatRequest, completions: list[Completion], model: str, format: ReplyFormat
    ) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(completions, request.n, model, kind, "chatcmpl")
        self._request, self._format = request, format
        self._parsers: dict[int, ReplyParser] = {}  # for the choices whose role has been sent

    def opening_chunks(self) -> list[dict[str, object]]:
        """Each choice's role comes alone, or OpenAI's client counts its first log-probs twice."""
        return [self.chunk(index, Delta("", [], None)) for index in range(len(self.completions))]

    def choice(self, index: int, delta: Delta) -> dict[str, object]:
        message: dict[str, object] = {}
        if index not in self._parsers:
            message["role"], self._parsers[index] = "assistant", ReplyParser(self._format)
        parser = self._parsers[index]
        message |= self._message(parser, delta)
        has_called = delta.ending == "stop" and parser.call_count
        return {
            "index": index,
            "delta" if self._request.stream else "message": message,
            "logprobs": self._logprobs(index, delta) if self._request.logprobs else None,
            "finish_reason": "tool_calls" if has_called else delta.ending,
        }

    def _message(self, parser: ReplyParser, delta: Delta) -> dict[str, object]:
        """The content is null in a reply that only calls, and in a stream while it still may be."""
        first, is_last = parser.call_count, delta.ending is not None
        parts = parser.add(delta.text, is_last=is_last)
        may_call = parser.call_count or (self._format.calls and not is_last)
        message: dict[str, object] = {"content": parts.content or (None if may_call else "")}
        if self._format.has_reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, parts.reasoning or None)
        if parts.calls:
            message["tool_calls"] = [
                ({"index": number} if self._request.stream else {})
                | {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                | {"function": call._asdict()}
                for number, call in enumerate(parts.calls, first)
            ]
        return message

    def _logprobs(self, index: int, delta: Delta) -> dict[str, object]:
        """The end token is not listed, as it is no part of the content."""
        completion = self.completions[index]
        tokenizer, calls = completion.codec.tokenizer, self._format.calls
        ends = set(map(tokenizer.token_id, calls.ends if calls else ()))

        def entry(token: int, logprob: float) -> dict[str, object]:
            text, data = tokenizer.token_text(token), tokenizer.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        content = [
            entry(*score[:2]) | {"top_logprobs": [entry(*other) for other in score.alternatives]}
            for score in delta.scores
            if not completion.ends_at(score.token) and score.token not in ends
        ]
        return {"content": content}
