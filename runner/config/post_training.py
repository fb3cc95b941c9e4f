"""Checks between the `objective.*` keys and the others."""

from collections.abc import Iterator

from runner.config.batches import batch_sizes
from runner.config.nearest import nearest_divisors, nearest_multiples
from runner.config.objective import COMPUTES_LOSS
from runner.config.references import reference_problems
from runner.config.schema import Config


def post_training_problems(config: Config) -> Iterator[str]:
    objective = config.objective
    if COMPUTES_LOSS.is_met(config):
        yield from reference_problems("objective.provider", objective.provider)
        yield from reference_problems("objective.reward", objective.reward)
    if config.model.objective and (objective.name != "lm" or objective.provider):
        other = "objective.provider" if objective.provider else f"objective={objective.name}"
        yield f"model.objective and {other} both give the loss; set only one"
    if objective.holds != "documents":
        yield from _record_problems(config)
    if objective.name == "dpo" and objective.beta == 0:
        yield "objective.beta=0 leaves DPO's loss without a gradient; try objective.beta=0.1"
    if objective.name == "grpo":
        yield from _group_problems(config)


def _record_problems(config: Config) -> Iterator[str]:
    """Of the objectives whose samples are single records."""
    name, data, train = f"objective={config.objective.name}", config.data, config.train
    if config.model.encoder_decoder:
        yield f"{name} needs a decoder-only model"
    if data.provider is not None:
        yield f"{name} reads its records from files; write them to one, and set data.path"
    if data.packing == "stream":
        yield f"{name} needs whole records; set data.packing=records, or leave the key out"
    if any(phase.seq_len for phase in data.phases):
        yield f"{name} has one record in each sample, so data.phases can't change seq_len"
    if train.tokens or train.tokens_per_parameter:
        yield (
            f"{name} can't know its tokens in advance; give the length in train.steps, "
            "train.samples or train.epochs"
        )


def _group_problems(config: Config) -> Iterator[str]:
    size, generate = config.objective.group_size, config.generate
    sizes = batch_sizes(config.train) if config.purpose.optimizes else ()
    if batch := next((batch for batch in sizes if batch % size), None):
        key = "train.global_batch" if batch == config.train.global_batch else "train.rampup's batch"
        fewer = f", or {nearest_divisors('objective.group_size', size, batch)}" * (batch > 3)
        yield (
            f"{key}={batch} counts completions, and doesn't divide into groups of "
            f"objective.group_size={size}; try {nearest_multiples(key, batch, size)}{fewer}"
        )
    if any(edge % size for edges in config.data.skip for edge in edges):
        yield f"data.skip would split a group; use multiples of objective.group_size={size}"
    if config.purpose.optimizes and (generate.temperature == 0 or generate.top_k == 1):
        yield (
            "objective=grpo compares several completions of a prompt, which greedy decoding would "
            "make equal; raise generate.temperature or generate.top_k, or leave them out"
        )
