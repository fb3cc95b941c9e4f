"""Megatron-LM's `PUT /api`."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from runner.inference.completion import Completion
from runner.inference.options import Options
from runner.inference.serving.protocol import Admission, Body, HttpError
from runner.tokenizers.generation_config import Probability


class MegatronRequest(Body):
    prompts: Annotated[list[str], Field(fail_fast=True)]
    tokens_to_generate: Annotated[int, Field(ge=0)] = 64
    # In these three, None stands for the model's own value.
    temperature: Annotated[float, Field(gt=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=0, le=1000)] | None = None
    top_p: Probability | None = None
    top_p_decay: Probability = 0.0
    top_p_bound: Probability = 0.0
    random_seed: Annotated[int, Field(ge=-1, lt=1 << 64)] = -1  # -1 picks a random one
    stop_token: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    add_BOS: bool = False
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    prevent_newline_after_colon: bool = False
    no_log: bool = False  # always honoured: prompts are never logged

    def completions(self, admission: Admission) -> list[Completion]:
        scores_prompt = self.logprobs and admission.codec.format.continues_prompt
        if self.top_k and self.top_p:
            raise HttpError(400, "set top_k or top_p, not both", "top_p")
        if not self.top_p and (self.top_p_decay or self.top_p_bound):
            raise HttpError(400, "top_p_decay and top_p_bound need top_p", "top_p")
        if self.top_p and self.top_p_bound > self.top_p:
            raise HttpError(400, "top_p_bound may not be above top_p", "top_p_bound")
        if self.tokens_to_generate == 0 and not scores_prompt:
            raise HttpError(400, "tokens_to_generate=0 needs logprobs, and a model with no encoder")
        if "" in self.prompts and not self.add_BOS:
            raise HttpError(400, "an empty prompt needs add_BOS", "prompts")
        stops = {"\n": self.stop_on_eol, "\n\n": self.stop_on_double_eol}
        options = Options.sampling(admission.defaults, self.temperature, self.top_k, self.top_p)
        options = replace(
            options,
            max_tokens=self.tokens_to_generate,
            top_p_decay=self.top_p_decay or 1.0,
            top_p_bound=self.top_p_bound,
            stop=tuple(text for text, wanted in stops.items() if wanted) or options.stop,
            stop_token=self.stop_token,
            newline_after_colon=not self.prevent_newline_after_colon,
            score_prompt=scores_prompt,
        )
        return admission.accept(
            self.prompts,
            options,
            None if self.random_seed < 0 else self.random_seed,
            prompt_key="prompts",
            length_key=self.first_given("tokens_to_generate"),
            begin=self.add_BOS,
        )

    def reply(self, done: list[Completion]) -> dict[str, object]:
        logprobs = [[score.logprob for score in (*c.prompt_scores, *c.scores)] for c in done]
        return {
            "text": [prompt + c.text for prompt, c in zip(self.prompts, done, strict=True)],
            "segments": [_segments(completion) for completion in done],
            "logprobs": logprobs if self.logprobs else None,
        }


def _segments(completion: Completion) -> list[str]:
    tokens = [*completion.prompt, *(score.token for score in completion.scores)]
    return list(map(completion.codec.token_text, tokens))
