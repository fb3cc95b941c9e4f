"""Benchmarks: files of questions, on which a model is scored whatever its objective."""

from collections.abc import Iterable

from runner.config.schema import Config
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import Tokenizer
from runner.train.benchmarks.base import Benchmark
from runner.train.benchmarks.generated_answers import GeneratedAnswers
from runner.train.benchmarks.multiple_choice import MultipleChoice

KINDS: dict[str, type[Benchmark]] = {
    MultipleChoice.kind: MultipleChoice,
    GeneratedAnswers.kind: GeneratedAnswers,
}


def prepare_benchmarks(config: Config, tokenizer: Tokenizer) -> list[Benchmark]:
    sets = config.eval.benchmarks
    return [KINDS[kind](name, path, tokenizer, config) for kind, name, path in sets]


def score_benchmarks(
    benchmarks: Iterable[Benchmark], pipeline: Pipeline, config: Config
) -> tuple[dict[str, float], dict[str, object]]:
    """The metrics, as `eval/NAME/METRIC`, and by NAME what was generated. All ranks call it."""
    metrics: dict[str, float] = {}
    generated: dict[str, object] = {}
    for benchmark in benchmarks:
        result = benchmark.score(pipeline, config)
        metrics |= {f"eval/{benchmark.name}/{name}": v for name, v in result.metrics.items()}
        generated |= {benchmark.name: result.generated} if result.generated else {}
    return metrics, generated
