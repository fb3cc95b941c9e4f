"""A job's tokenizer and number of ids, which a new run may extend beyond those of its weights."""

from typing import TYPE_CHECKING, NamedTuple

from runner.config import keys
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import origin_of

if TYPE_CHECKING:
    from runner.tokenizers.tokenizer import Tokenizer


class Vocabulary(NamedTuple):
    """What a source of weights settles about the text."""

    tokenizer: "Tokenizer | None"  # without one, `data.tokenizer` is free
    generation: GenerationConfig
    extended: "Tokenizer | None" = None  # the weights' own, if `tokenizer` adds tokens to it


def vocabulary_of(source: WeightSource | None, config: Config) -> Vocabulary:
    """The weights' own tokenizer or, in a new run, a `data.tokenizer` that adds tokens to it."""
    from runner.data.preprocessing.corpus import choose_tokenizer

    if source is None:
        return Vocabulary(None, GenerationConfig())
    try:
        return Vocabulary(*source.tokenizer(config))
    except InputError as error:
        own_name = source.tokenizer_name(config)
        if own_name in (None, config.data.tokenizer):
            raise
        own, generation = source.tokenizer(keys.replace(config, {"data.tokenizer": own_name}))
        if own is None or not (named := choose_tokenizer(config.data)).extends(own):
            raise
        origin = origin_of(source)
        if config.purpose.needs_weights or (origin and origin.whole_state):
            raise InputError(
                f"{error}. To add its tokens, start a new run_dir from these weights"
            ) from error
    if generation.end_ids and named.eod != own.eod:
        generation = generation.also_ending_at(named.eod)
    return Vocabulary(named, generation, own)


def vocab_size(request: Request, tokenizer: "Tokenizer", vocabulary: Vocabulary) -> int:
    """`model.vocab_size`, or by default what the job's `tokenizer` needs.

    A model's own tokenizer may have ids beyond the embedding, such as a pad token that was added
    later. Those are refused only where they occur, in data or in a prompt.
    """
    from runner.train.objectives import sample_format_of

    config = request.config
    special_ids = sample_format_of(config).special_ids
    special = special_ids(tokenizer)
    size, needed = config.model.vocab_size, max([tokenizer.vocab_size - 1, *special]) + 1
    if vocabulary.extended and special_ids(vocabulary.extended) != special:
        raise InputError(
            f"data.tokenizer={config.data.tokenizer} adds tokens at ids that model="
            f"{config.model.name} has trained with another meaning; leave the key out"
        )
    if size is None or size >= needed:
        return size or needed
    if vocabulary.extended:
        if not request.is_given("model.vocab_size"):
            return needed
        fix = "raise it, or leave it out"
    elif vocabulary.tokenizer:
        always_used = [tokenizer.eod, *tokenizer.encode("", special=True), *special]
        if max(always_used) < size:
            return size
        fix = f"the model has no embedding for its special token {max(always_used)}"
    elif config.model.pretrained:
        fix = (
            "set data.tokenizer to the one that the model was trained with or, if this one only "
            f"adds tokens to that, model.vocab_size={needed}"
        )
    else:
        fix = "raise it, or leave it out"
    raise InputError(
        f"model.vocab_size={size}, but data.tokenizer={config.data.tokenizer} needs {needed} ids; "
        + fix
    )
