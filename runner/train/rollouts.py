"""GRPO's completions: drawn from the model that trains, rewarded, and turned into samples.

    each dp rank's prompts -> all-gather -> `Decoder` -> each rank rewards some -> all-gather

So every rank has all of a step's rollouts, and a group may span replicas. A completion's seed comes
from its sample's number, so there is no state to save, and no layout changes what is drawn.
"""

import functools
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from runner.config.references import load_reference
from runner.config.schema import Config
from runner.data.answers import exact_match
from runner.data.post_training import StoredPrompt
from runner.data.preprocessing.formats import ReadOptions
from runner.data.preprocessing.prompt_records import PromptFields, stops_after
from runner.data.sample import IGNORE, Samples
from runner.distributed.initial import key_of
from runner.errors import InputError
from runner.inference.codec import Codec
from runner.inference.options import Options
from runner.inference.replicas import Answer, Ask, Decoder
from runner.pipeline.model import Model
from runner.tokenizers.chat_template import opened_reasoning
from runner.tokenizers.tokenizer import Tokenizer

Reward = Callable[[str, Mapping[str, Any]], float]


class Rollout(NamedTuple):
    sample_id: int
    prompt: list[int]
    answer: Answer
    reward: float  # NaN if the model's scores weren't finite


class Sampler:
    def __init__(self, config: Config) -> None:
        self.config, name = config, config.objective.reward
        self.reward: Reward = load_reference("objective.reward", name) if name else exact_match
        # The model's generation config is left out: its penalties would draw from another policy.
        self.options = Options.of(config.generate)

    def attach(self, model: Model, tokenizer: Tokenizer) -> None:
        self.mesh, self.codec = model.mesh, Codec.of(self.config.model, tokenizer)
        self.decoder = Decoder(model, self.codec, self.config)
        self._fields = ReadOptions.of(self.config.data).fields

    def roll_out(self, samples: Samples, seed: int, *, begins_step: bool) -> list[Rollout]:
        """All ranks call it with their share of a batch, and get the whole batch's rollouts."""
        host, counts = self.mesh.host, samples["counts"]
        own = zip(samples["sample_ids"][counts].tolist(), samples["prompts"][counts], strict=True)
        prompts = dict(host.all_gather_items(own if self.mesh.is_loss_rank else ()))
        prompts = dict(sorted(prompts.items()))
        options_for = functools.cache(self._options_for)
        asks = [Ask(p.ids, options_for(p), key_of(seed, number)) for number, p in prompts.items()]
        answers = self.decoder.answer(asks, drops_gradients=begins_step)
        pairs = list(zip(prompts.values(), answers, strict=True))
        rewards = host.all_gather_items(
            self._reward_or_fault(*pairs[i]) for i in host.share(len(pairs))
        )
        rollouts = []
        for (number, prompt), answer, reward in zip(prompts.items(), answers, rewards, strict=True):
            if isinstance(reward, str):
                raise InputError(reward)
            rollouts.append(Rollout(number, prompt.ids, answer, reward))
        return rollouts

    def _options_for(self, prompt: StoredPrompt) -> Options:
        assert isinstance(self._fields, PromptFields)
        given = self._fields.prompt_of(prompt.record, self.codec.tokenizer.has_chat_template)
        return replace(
            self.options,
            max_tokens=prompt.max_tokens,
            stop=(*self.options.stop, *stops_after(given)),
            continues_prompt=isinstance(given, str),
        )

    def _reward_or_fault(self, prompt: StoredPrompt, answer: Answer) -> float | str:
        """A fault is returned, so that all ranks raise it together."""
        if answer.ending == "not finite":
            return math.nan
        name = self.config.objective.reward
        opened = "" if name else opened_reasoning(self.codec.tokenizer, prompt.ids)
        try:
            reward: Any = self.reward(opened + answer.text, prompt.record)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"raised {error!r}, in line {where.lineno} of {where.filename}"
        else:
            reward = reward.item() if getattr(reward, "shape", None) == () else reward
            if isinstance(reward, numbers.Real) and math.isfinite(reward):
                return float(reward)
            fault = f"returned {reward!r:.60}, and not a finite number"
        function = f"objective.reward={name}" if name else "the built-in reward, exact match,"
        return (
            f"{function} {fault}.\n  The completion: {answer.text!r:.300}\n"
            f"  The record: {prompt.record!r:.300}"
        )


def summary(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """`truncated` is the share of completions that ran into their limit."""
    values: dict[str, list[float]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "completion_length": [len(rollout.answer.tokens) for rollout in rollouts],
        "truncated": [rollout.answer.ending == "length" for rollout in rollouts],
    }
    return {name: float(np.mean(each)) for name, each in values.items()}


def as_samples(rollouts: Sequence[Rollout], length: int) -> Samples:
    """The very ids that were drawn: their text might be tokenized otherwise."""
    shape = len(rollouts), length
    tokens, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    sampler = np.zeros(shape, np.float32)
    for row, (_, prompt, answer, _) in enumerate(rollouts):
        start, stop = len(prompt), len(prompt) + len(answer.tokens)
        tokens[row, :stop] = prompt + answer.tokens
        labels[row, start - 1 : stop - 1] = answer.tokens
        sampler[row, start - 1 : stop - 1] = answer.log_probs
    return {
        "tokens": tokens,
        "labels": labels,
        "sampler": sampler,
        "reward": np.array([rollout.reward for rollout in rollouts], np.float32),
        "sample_ids": np.array([rollout.sample_id for rollout in rollouts], np.int64),
    }
