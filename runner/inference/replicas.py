"""Decoding a known list of prompts between training steps, for GRPO and `eval.generate`."""

from collections.abc import Sequence
from typing import NamedTuple

from runner.config.schema import Config
from runner.inference.codec import Codec
from runner.inference.completion import Completion, Ending
from runner.inference.engine import Engine
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.pipeline.model import Model


class Ask(NamedTuple):
    prompt: list[int]
    options: Options
    seed: int


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, if it ended by one
    log_probs: list[float]
    text: str
    ending: Ending


class Decoder:
    """Decodes with `model`'s weights, as they are at each call. All ranks make one."""

    def __init__(self, model: Model, codec: Codec, config: Config) -> None:
        self.model, self.codec, self.config = model, codec, config

    def answer(self, asks: Sequence[Ask]) -> list[Answer]:
        """All ranks call it with the same `asks`, and get the same answers."""

        def work(engine: Engine) -> list[Answer]:
            engine.add(done := [Completion(self.codec, *ask) for ask in asks])
            while engine.load:
                engine.step()
            return [_answer_of(completion) for completion in done]

        answers = with_engine(work, self.model, self.codec, self.config, pack_weights=False)
        return self.model.mesh.host.all_gather_items(answers or [])


def _answer_of(completion: Completion) -> Answer:
    assert completion.ending is not None
    tokens, log_probs = ([score[field] for score in completion.scores] for field in (0, 1))
    return Answer(tokens, log_probs, completion.text, completion.ending)  # type: ignore[arg-type]
