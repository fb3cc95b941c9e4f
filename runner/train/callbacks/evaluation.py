"""What runs every `eval.every` steps: validation, benchmarks and sampling."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

from runner.config.generate import DEFAULT_MAX_TOKENS
from runner.data.iterators import HeldOut
from runner.distributed.spans import span, untimed
from runner.inference.codec import Codec
from runner.inference.options import Options, model_defaults
from runner.inference.ranks import complete_prompts
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.benchmarks import score_benchmarks
from runner.train.benchmarks.base import Benchmark
from runner.train.data import TrainingData
from runner.train.divergence import explain_loss
from runner.train.loop import Callback, Order, Run

log = logging.getLogger(__name__)


class Validation(Callback):
    """Logs the validation losses, of the EMA too, the benchmarks, and at the end the test loss."""

    def __init__(self, data: TrainingData, benchmarks: Sequence[Benchmark]) -> None:
        self.data, self.benchmarks = data, benchmarks
        self.not_finite: str | None = None  # what is wrong with the last step's losses

    def on_step(self, run: Run) -> None:
        if not _is_validation_step(run):
            return
        trainer, sets = run.trainer, self.data.next_validation()
        with span("validation"), untimed():
            self._log_losses(run, sets)
            if trainer.ema is not None:
                with trainer.ema.swapped_in():
                    self._log_losses(run, sets, "ema_")
            if run.step == run.last_step:
                self._log_losses(run, self.data.iterators.held_out("test"))
        if self.benchmarks:
            with span("benchmarks"), untimed():
                run.row |= score_benchmarks(self.benchmarks, trainer.pipeline, run.config)[0]

    def _log_losses(self, run: Run, sets: Mapping[str, HeldOut], weights: str = "") -> None:
        """Log each set's loss and the objective's statistics, as in "valid/{weights}loss"."""
        trainer = run.trainer
        for prefix, samples in sets.items():
            metric = f"{prefix}/{weights}loss"
            forward = functools.partial(trainer.objective.validate, samples, trainer.micro_batch)
            if not (found := forward())["tokens"]:
                log.warning("there is no %s: none of its samples has a labelled token", metric)
                continue
            for name in trainer.objective.validated:
                run.log(f"{prefix}/{weights}{name}", found[name])
            if run.step == run.last_step and not (math.isfinite(found["loss"]) or self.not_finite):
                cause = explain_loss(run.model, forward)
                self.not_finite = f"the final {metric} is {found['loss']}: {cause}"


class Sampling(Callback):
    """After each validation, shows some of the objective's own completions, and continues the
    prompts of `generate.during_training`."""

    order = Order.LAST

    def __init__(
        self, tokenizer: Tokenizer, show: Callable[[int, list[tuple[str, str]]], None]
    ) -> None:
        self.tokenizer, self.show = tokenizer, show

    def on_start(self, run: Run) -> None:
        if run.config.generate.during_training:  # refuse them now, not at the first validation
            model_defaults(run.config.generate, self.tokenizer.generation)

    def on_step(self, run: Run) -> None:
        if _is_validation_step(run):
            texts = run.trainer.objective.texts() if run.model.mesh.rank == 0 else []
            self.show(run.step, texts + self._continued(run))

    def _continued(self, run: Run) -> list[tuple[str, str]]:
        config, prompts = run.config, run.config.generate.during_training
        if not prompts:
            return []
        codec = Codec.of(config.model, self.tokenizer)
        length = config.generate.max_tokens or DEFAULT_MAX_TOKENS
        options = Options.of(config.generate, self.tokenizer.generation).limited_to(length)
        with untimed():
            done = complete_prompts(map(codec.encode, prompts), options, run.model, codec, config)
        arrow = "" if codec.format.continues_prompt else " -> "
        pairs = zip(prompts, done, strict=False)  # only rank 0 has any
        return [(prompt + arrow, completion.text) for prompt, completion in pairs]


def _is_validation_step(run: Run) -> bool:
    return run.step == run.last_step or run.is_due(run.config.eval.every)
