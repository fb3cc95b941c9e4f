"""Samples from a model that is being trained."""

from collections.abc import Callable

from runner.config.generate import DEFAULT_MAX_TOKENS
from runner.config.schema import Config
from runner.distributed.spans import untimed
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.engine import Engine
from runner.inference.options import Options, model_defaults
from runner.inference.ranks import with_engine
from runner.pipeline.model import Model
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.callbacks.validation import is_validation_step
from runner.train.loop import Callback, Run


class Sampling(Callback):
    """Continues the prompts of `generate.during_training` after each validation."""

    def __init__(
        self, tokenizer: Tokenizer, show: Callable[[int, list[tuple[str, str]]], None]
    ) -> None:
        self.tokenizer, self.show = tokenizer, show

    def on_start(self, run: Run) -> None:
        if run.config.generate.during_training:  # refuse them now, not at the first validation
            model_defaults(run.config.generate, self.tokenizer.generation)

    def on_step(self, run: Run) -> None:
        if is_validation_step(run):
            with untimed():
                self.show(run.step, sample(run.model, self.tokenizer, run.config))


def sample(model: Model, tokenizer: Tokenizer, config: Config) -> list[tuple[str, str]]:
    """On rank 0, each prompt of `generate.during_training` with its continuation.

    Every rank must call this. It changes no weight and draws from no shared generator.
    """
    codec, prompts = Codec.of(config.model, tokenizer), config.generate.during_training
    if not prompts:
        return []

    def continue_all(engine: Engine) -> list[tuple[str, str]]:
        length = config.generate.max_tokens or DEFAULT_MAX_TOKENS
        options = Options.of(config.generate, tokenizer.generation).limited_to(length)
        texts = list(completions(codec, map(codec.encode, prompts), options, config.seed))
        engine.add(texts)
        while engine.load:  # unlike `complete`, this doesn't raise on non-finite logits
            engine.step()
        arrow = " -> " * codec.has_encoder  # an encoder's prompt is answered, not continued
        return [(prompt + arrow, text.text) for prompt, text in zip(prompts, texts, strict=True)]

    own_code = config.model.own_code
    samples = with_engine(
        continue_all, model, codec, config.generate, pack_weights=False, own_code=own_code
    )
    return samples or []
