"""`objective=grpo`: group relative policy optimization (Shao et al., 2024), on-policy.

Each step draws `objective.group_size` completions of each prompt from the present weights, and
makes one update. So the ratio of the policy to the sampler is 1, and nothing is clipped.
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from runner.config.schema import Config
from runner.data.post_training import RolloutFormat
from runner.data.sample import IGNORE, Samples, SharedSamples
from runner.distributed.mesh import Mesh
from runner.errors import DivergedError, InputError
from runner.inference.completion import NOT_FINITE
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.objectives.log_probs import LogProbObjective, Tensors
from runner.train.rollouts import Rollout, Sampler, as_samples, summary

log = logging.getLogger(__name__)

LEAST_STD = 1e-4
HELD_OUT_SEED = 0  # a validation draws alike in every step and every run
SHOWN = 2  # completions, at each validation
TIED_STEPS = 20  # before a warning


class GRPO(LogProbObjective):
    """A sample is a completion. Besides `tokens` and `labels`, it has a `reward`, an `advantage`,
    and the `sampler`'s log-probabilities."""

    sample_format = RolloutFormat
    reserved = (
        *LogProbObjective.reserved,
        "reward",
        "completion_length",
        "truncated",
        "tied_groups",
        "logprob_gap",
        "kl",
    )

    def __init__(self, config: Config, mesh: Mesh, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(config, mesh, tokenizer)
        self.beta, self.sampler = config.objective.beta or 0.0, Sampler(config)
        self.temperature = self.sampler.options.temperature
        self.uses_reference = bool(self.uses_reference or self.beta) and config.purpose.optimizes
        self._tied_steps = 0  # in a row, in which no group had different rewards

    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """From the rewards of one prompt's completions."""
        return np.asarray((rewards - rewards.mean()) / (rewards.std(ddof=1) + LEAST_STD))

    def terms(self, log_probs: Tensor, samples: Tensors) -> Tensors:
        ratio = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of `log_probs`
        loss = -samples["advantage"][:, None] * ratio
        return {"loss": loss + self.beta * self.kl(log_probs, samples) if self.beta else loss}

    def kl(self, log_probs: Tensor, samples: Tensors) -> Tensor:
        """Each token's estimate of the divergence from the reference, which is never negative."""
        log_ratio = samples["reference"] - log_probs
        return log_ratio.expm1() - log_ratio

    @property
    def statistics(self) -> Sequence[str]:  # type: ignore[override]
        return [*super().statistics, "train/logprob_gap", *["train/kl"] * self.uses_reference]

    def monitors(self, log_probs: Tensor, samples: Tensors) -> Tensors:
        found = {"logprob_gap": (log_probs - samples["sampler"]).abs()}
        found |= {"kl": self.kl(log_probs, samples)} if self.uses_reference else {}
        if self.per == "token":
            return found
        lengths = (samples["labels"] != IGNORE).sum(1).clamp(min=1)
        return {name: values.sum(1) / lengths for name, values in found.items()}

    def attach(self, pipeline: Pipeline) -> None:
        super().attach(pipeline)
        assert self.tokenizer is not None
        self.sampler.attach(pipeline.model, self.tokenizer)

    def draw(self, samples: Samples) -> Samples:
        assert isinstance(samples, SharedSamples)
        began = time.perf_counter()
        rollouts = self.sampler.roll_out(samples, self.config.seed, begins_step=True)
        if any(math.isnan(rollout.reward) for rollout in rollouts):
            raise DivergedError(f"a rollout failed, as {NOT_FINITE}, or a lower optim.lr")
        rewards = np.array([rollout.reward for rollout in rollouts])
        prompts = np.array([r.sample_id for r in rollouts]) // self.config.objective.group_size
        groups = np.split(rewards, np.flatnonzero(np.diff(prompts)) + 1)
        advantages = np.concatenate(list(map(self._checked_advantages, groups)))
        self.step_metrics = {f"train/{name}": x for name, x in summary(rollouts).items()} | {
            "train/tied_groups": float(np.mean([np.ptp(group) == 0 for group in groups])),
            "perf/rollout_s": time.perf_counter() - began,
        }
        self._tied_steps = (self._tied_steps + 1) * (self.step_metrics["train/tied_groups"] == 1)
        if self._tied_steps == TIED_STEPS:
            log.warning(
                "for %d steps, all completions of each prompt have had the same reward, so there "
                "was nothing to learn. The mean reward is %g",
                *(TIED_STEPS, rewards.mean()),
            )
        self._shown = rollouts[:: self.config.objective.group_size][:SHOWN]
        own = samples.cut.share(self.mesh.dp.rank)
        drawn = as_samples(rollouts[own], self.config.data.seq_len)
        return SharedSamples(drawn | {"advantage": advantages[own].astype(np.float32)}, samples.cut)

    def texts(self) -> list[tuple[str, str]]:
        decode = self.sampler.codec.decode
        return [(decode(rollout.prompt), rollout.answer.text) for rollout in self._shown]

    def validate(self, held_out: Iterable[Samples], micro_batch: int) -> dict[str, float]:
        """One completion for each prompt. The loss is the negative reward, which training lowers:
        that of `terms` only has the right gradient."""
        rollouts: list[Rollout] = []
        for samples in held_out:
            rollouts += self.sampler.roll_out(samples, HELD_OUT_SEED, begins_step=False)
        found, tokens = summary(rollouts), sum(len(r.answer.tokens) for r in rollouts)
        counts = {"samples": len(rollouts), "tokens": max(tokens, 1)}
        return {"loss": 0 - found["reward"], **found, **counts}

    @property
    def validated(self) -> Sequence[str]:
        return "loss", "reward", "completion_length", "truncated"

    def _checked_advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """A branch may begin inside a group, and leave it one completion."""
        found = np.asarray(self.advantages(rewards.copy()) if len(rewards) > 1 else [0], float)
        if found.shape != rewards.shape or not np.isfinite(found).all():
            raise InputError(
                f"{type(self).__name__}.advantages must give a finite number for each reward, but "
                f"made {found} of {rewards}"
            )
        return found
