"""`eval.generate`: the share of a set's problems that greedy decoding answers exactly."""

import logging
import math
import statistics
from dataclasses import replace
from typing import Any

from runner.config.generate import ANSWER_MAX_TOKENS
from runner.config.schema import Config
from runner.data.answers import exact_match
from runner.data.preprocessing.cache import digest
from runner.data.preprocessing.prompt_records import stops_after
from runner.data.problems import read_problems
from runner.errors import amended
from runner.inference.codec import Codec
from runner.inference.prompter import Prompt, Prompter
from runner.inference.replicas import Ask, Decoder
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.chat_template import opened_reasoning
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.benchmarks.base import Benchmark, BenchmarkScore

log = logging.getLogger(__name__)


class GeneratedAnswers(Benchmark):
    kind = "generate"

    def prepare(self, path: str, tokenizer: Tokenizer, config: Config) -> str:
        self.codec = Codec.of(config.model, tokenizer)
        self.max_tokens = config.generate.max_tokens or ANSWER_MAX_TOKENS
        greedy = config.generate.model_copy(
            update={"temperature": 0.0, "max_tokens": self.max_tokens}
        )
        with amended(subject=self.key):
            prompter = Prompter(self.codec, greedy, config.data.chat_date)
        problems = list(read_problems(self.key, path, config.data, prompter.can_chat))
        self.prompts: list[Prompt] = []
        for problem in problems:
            with amended(subject=problem.place):
                prompt = prompter.prompt(problem.prompt)
            stop = (*prompt.options.stop, *stops_after(problem.prompt))
            self.prompts.append(replace(prompt, options=replace(prompt.options, stop=stop)))
        self.answers = [problem.answers for problem in problems]
        self._has_warned = False
        return digest([(problem.prompt, problem.answers) for problem in problems])[:16]

    def score(self, pipeline: Pipeline, config: Config) -> BenchmarkScore:
        asks = [Ask(prompt.ids, prompt.options, seed=0) for prompt in self.prompts]
        replies = Decoder(pipeline.model, self.codec, config).answer(asks)
        if any(reply.ending == "not finite" for reply in replies):
            return BenchmarkScore({"exact_match": math.nan})
        rows: list[dict[str, Any]] = [
            prompt.as_json()
            | {
                "text": reply.text,
                "finished": reply.ending == "stop",
                "answer": answers[0] if len(answers) == 1 else answers,
                "exact_match": exact_match(opened + reply.text, {"answer": answers}),
            }
            for prompt, reply, answers in zip(self.prompts, replies, self.answers, strict=True)
            for opened in [opened_reasoning(self.codec.tokenizer, prompt.ids)]
        ]
        cut = sum(not (row["finished"] or row["exact_match"]) for row in rows)
        if cut and not self._has_warned and pipeline.model.mesh.rank == 0:
            self._has_warned = True
            log.warning(
                "%s: %d of %d replies are wrong and didn't end within generate.max_tokens=%d or "
                "the model's %d positions",
                *(self.key, cut, len(rows), self.max_tokens, self.codec.context),
            )
        return BenchmarkScore(
            {"exact_match": statistics.fmean(row["exact_match"] for row in rows)}, rows
        )
