"""`eval.choices`: the share of a set's questions whose likeliest choice is the right one."""

from runner.config.schema import Config
from runner.data.choices import choice_set, read_questions
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.benchmarks.base import Benchmark, BenchmarkScore
from runner.train.objectives.multiple_choice import log_likelihoods


class MultipleChoice(Benchmark):
    kind = "choices"

    def prepare(self, path: str, tokenizer: Tokenizer, config: Config) -> str:
        self.choices = choice_set(self.key, list(read_questions(self.key, path)), tokenizer, config)
        return self.choices.fingerprint

    def score(self, pipeline: Pipeline, config: Config) -> BenchmarkScore:
        found = log_likelihoods(pipeline, self.choices.continuations, config)
        return BenchmarkScore(self.choices.accuracies(found))
