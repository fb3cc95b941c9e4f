"""OpenAI's `POST /v1/chat/completions`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from runner.errors import InputError
from runner.inference.completion import Completion, Delta
from runner.inference.serving.http_error import HttpError
from runner.inference.serving.openai import OpenAiRequest, Reply
from runner.inference.serving.protocol import Admission
from runner.tokenizers.messages import checked_conversation

Length = Annotated[int, Field(ge=1)]


def _no_tools(tools: list[Any]) -> list[Any]:
    if tools:
        raise ValueError("calling tools is not supported, so the list must be empty")
    return tools


Nothing = Annotated[list[Any], AfterValidator(_no_tools)]


class ChatRequest(OpenAiRequest):
    messages: list[Any]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None  # the newer name
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    # For the chat template, under the names that `transformers` and vLLM use.
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    reasoning_effort: str | None = None
    # Many clients always send these, so their no-op values are accepted.
    response_format: dict[Literal["type"], Literal["text"]] = {}
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = []
    tools: Nothing = []
    functions: Nothing = []
    tool_choice: Literal["none", "auto"] = "none"
    function_call: Literal["none", "auto"] = "none"
    # These change no reply.
    parallel_tool_calls: bool = True
    store: bool = False
    metadata: dict[str, Any] = {}
    prediction: dict[str, Any] = {}
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    service_tier: str = ""

    def completions(self, admission: Admission) -> list[Completion]:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "max_tokens and max_completion_tokens differ; send one of them"
            raise HttpError(400, message, "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs", "top_logprobs")
        prompt = self._prompt(admission)
        length = self.max_tokens or self.max_completion_tokens
        options = replace(self.options(admission, length), alternatives=self.top_logprobs)
        return admission.accept(
            [prompt],
            admission.chat.for_reply(options, is_begun=self.continue_final_message),
            self.seed,
            prompt_key="messages",
            length_key="max_tokens" if self.max_tokens else "max_completion_tokens",
            length_given=length is not None,
            copies=self.n,
        )

    def reply(self, completions: list[Completion], model: str) -> Reply:
        return ChatReply(self, completions, model)

    def _prompt(self, admission: Admission) -> list[int]:
        variables = {"reasoning_effort": self.reasoning_effort} | self.chat_template_kwargs
        continues, opens_turn = self.continue_final_message, self.add_generation_prompt
        try:
            return admission.chat.template.prompt(
                checked_conversation(self.messages, variables=variables),
                add_generation_prompt=not continues if opens_turn is None else opens_turn,
                continue_final_message=continues,
            )
        except InputError as error:
            raise HttpError(400, f"messages: {error}", "messages") from error


class ChatReply(Reply):
    def __init__(self, request: ChatRequest, completions: list[Completion], model: str) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(completions, request.n, model, kind, "chatcmpl")
        self._request = request
        self._begun: set[int] = set()  # the choices whose role has been sent

    def opening_chunks(self) -> list[dict[str, object]]:
        """Each choice's role comes alone, or OpenAI's client counts its first log-probs twice."""
        return [self.chunk(index, Delta("", [], None)) for index in range(len(self.completions))]

    def choice(self, index: int, delta: Delta) -> dict[str, object]:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return {
            "index": index,
            "delta" if self._request.stream else "message": role | {"content": delta.text},
            "logprobs": self._logprobs(index, delta) if self._request.logprobs else None,
            "finish_reason": delta.ending,
        }

    def _logprobs(self, index: int, delta: Delta) -> dict[str, object]:
        """The end token is not listed, as it is no part of the content."""
        completion = self.completions[index]
        tokenizer = completion.codec.tokenizer

        def entry(token: int, logprob: float) -> dict[str, object]:
            text, data = tokenizer.token_text(token), tokenizer.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        content = [
            entry(*score[:2]) | {"top_logprobs": [entry(*other) for other in score.alternatives]}
            for score in delta.scores
            if not completion.ends_at(score.token)
        ]
        return {"content": content}
