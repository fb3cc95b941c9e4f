"""Whether a model's sizes fit each other and the layout."""

from collections.abc import Iterator

from runner.config.nearest import nearest_divisors, nearest_multiples
from runner.config.references import reference_problems
from runner.config.schema import Config


def model_problems(config: Config) -> Iterator[str]:
    model, parallel = config.model, config.parallel
    yield from reference_problems("model.provider", model.provider)
    if model.hidden % model.heads:
        yield (
            f"model.hidden={model.hidden} doesn't divide into model.heads={model.heads}; try "
            f"{nearest_multiples('model.hidden', model.hidden, model.heads)}, or "
            f"{nearest_divisors('model.heads', model.heads, model.hidden)}"
        )
    if model.heads % parallel.tp:
        yield (
            f"model.heads={model.heads} doesn't divide by parallel.tp={parallel.tp}; try "
            f"{nearest_divisors('parallel.tp', parallel.tp, model.heads)}, or "
            f"{nearest_multiples('model.heads', model.heads, parallel.tp)}"
        )
    if model.blocks < parallel.stages:
        virtual = parallel.virtual_stages
        interleaved = f" × parallel.virtual_stages={virtual}" if virtual > 1 else ""
        yield (
            f"model.layers={model.layers} is too few for parallel.pp={parallel.pp}{interleaved}: "
            f"each stage needs a layer; try parallel.pp={max(1, model.blocks // virtual)}, or "
            f"model.layers={parallel.stages}"
        )
    if model.max_positions is not None and config.data.seq_len > model.max_positions:
        yield (
            f"data.seq_len={config.data.seq_len} is more than the model has positions for "
            f"(model.max_positions={model.max_positions}); try data.seq_len={model.max_positions}"
        )
