"""Preparing a job once, before its ranks start: tokenizer, data, downloads and final checks."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.hub import fetch_weights, open_pretrained
from runner.checkpoint.manifest import TOKENIZER
from runner.config.batches import Progress
from runner.config.model_rules import model_problems
from runner.config.request import Request
from runner.config.rules import layout_problems
from runner.config.schema import Config
from runner.config.task import task_named
from runner.data.tokenizers.generation_config import GenerationConfig
from runner.errors import InputError
from runner.job.origin import Origin, origin_of
from runner.launch.ranks import prepare_to_run, run_on_ranks

if TYPE_CHECKING:
    from runner.data.preprocessing.corpus import Corpus
    from runner.data.tokenizers.tokenizer import Tokenizer
    from runner.parallel.mesh import Mesh

log = logging.getLogger(__name__)

T = TypeVar("T")

OLD_TOKENIZERS = ("vocab.json", "tokenizer.model", "spiece.model")


@dataclass(frozen=True)
class Job:
    config: Config  # with the vocabulary, the positions and the device filled in
    origin: Origin | None
    tokenizer: "Tokenizer"
    corpus: "Corpus | None"
    pretrained: tuple[Path, ...] = ()  # the files of `model.pretrained`, if there is no `origin`

    @property
    def data(self) -> "Corpus":
        assert self.corpus is not None, "this job was prepared without data"
        return self.corpus

    def run(self, work: "Callable[[Job, Mesh], T]") -> T:
        """Call `work` on every rank, and return rank 0's result."""
        return run_on_ranks(functools.partial(work, self), self.config)


def job_problems(config: Config) -> Iterator[str]:
    """What is wrong with the model, the layout or the source of the weights."""
    yield from model_problems(config)
    yield from layout_problems(config)
    has_weights = origin_of(config) or config.model.pretrained
    if task_named(config.task).needs_weights and not has_weights:
        yield f"task={config.task} needs weights; set checkpoint.load to a run or a checkpoint"


def prepare_job(request: Request) -> Job:
    """Do the checks that need the data, a download or torch."""
    config, task = request.config, task_named(request.config.task)
    prepare_to_run(config)
    from runner.data.datasets import build_datasets
    from runner.data.iterators import sample_counts
    from runner.data.preprocessing.corpus import choose_tokenizer, prepare_corpus
    from runner.launch.init_distributed import choose_device

    origin, corpus = origin_of(config), None
    (tokenizer, generation), pretrained = _tokenizer_of_weights(config), _pretrained_files(config)
    came_with_weights = tokenizer is not None
    if task.reads_data:
        corpus = prepare_corpus(config.data, tokenizer)
        tokenizer = corpus.tokenizer
    tokenizer = tokenizer or choose_tokenizer(config.data)
    tokenizer.generation = generation
    vocab_size = _vocab_size(config, tokenizer, came_with_weights)
    positions = config.model.max_positions or config.data.seq_len
    device = choose_device(config) if task.loads_weights else config.device
    config = request.replace(
        {"model.vocab_size": vocab_size, "model.max_positions": positions, "device": device}
    ).config
    if corpus is not None:
        build_datasets(config, corpus, sample_counts(config, Progress()))
    _build_on_meta(config, pretrained)
    return Job(config, origin, tokenizer, corpus, pretrained)


def fetch(request: Request) -> "Tokenizer | None":
    """Download what the weights need, without torch. Returns their tokenizer, if they have one."""
    tokenizer, _ = _tokenizer_of_weights(request.config)
    _pretrained_files(request.config)
    return tokenizer


def _vocab_size(config: Config, tokenizer: "Tokenizer", came_with_weights: bool) -> int:
    """`model.vocab_size`, or by default what the tokenizer needs.

    A model's own tokenizer may have ids beyond the embedding, such as a pad token that was added
    later. Those are refused only where they occur, in data or in a prompt.
    """
    from runner.data.span_corruption import ids_needed, sentinels

    size, needed = config.model.vocab_size, ids_needed(config.model, tokenizer)
    if size is None or size >= needed:
        return size or needed
    if came_with_weights:
        always_used = [tokenizer.eod, *tokenizer.encode("", special=True)]
        always_used += sentinels(tokenizer) if config.model.encoder_decoder else []
        if max(always_used) < size:
            return size
        fix = f"the model has no embedding for its special token {max(always_used)}"
    elif config.model.pretrained:
        fix = "set data.tokenizer to the one that the model was trained with"
    else:
        fix = "raise it, or leave it out"
    raise InputError(
        f"model.vocab_size={size}, but data.tokenizer={config.data.tokenizer} needs {needed} ids; "
        + fix
    )


def _pretrained_files(config: Config) -> tuple[Path, ...]:
    """The weight files. None are needed if a checkpoint replaces them or the task loads none."""
    source = config.model.pretrained
    if source is None or origin_of(config) or not task_named(config.task).loads_weights:
        return ()
    return tuple(fetch_weights(source))


def _tokenizer_of_weights(config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
    """The tokenizer, if any, and the generation config that come with the starting weights."""
    if (origin := origin_of(config)) is not None:
        saved = _saved_tokenizer(config, origin.peek())
        return saved, saved.generation
    if config.model.pretrained is None:
        return None, GenerationConfig()
    return _pretrained_tokenizer(config, config.model.pretrained)


def _pretrained_tokenizer(
    config: Config, source: str
) -> "tuple[Tokenizer | None, GenerationConfig]":
    """If `data.tokenizer` names another tokenizer than the model's, it must give the same ids."""
    from runner.data.preprocessing.corpus import choose_tokenizer
    from runner.data.tokenizers.files import fetch_tokenizer
    from runner.data.tokenizers.tokenizer import tokenizer_of

    name = config.data.tokenizer
    with open_pretrained(source) as repository:
        own = tokenizer_of(repository) if fetch_tokenizer(repository) else None
        generation = GenerationConfig.read(repository)
        if own is None and name in ("byte", "char") and any(map(repository.find, OLD_TOKENIZERS)):
            raise InputError(
                "it has its tokenizer only in an older format; `save_pretrained` of a "
                "transformers tokenizer writes the tokenizer.json that is needed"
            )
    if own is None:
        log.warning("%s has no tokenizer.json, so it runs with data.tokenizer=%s", source, name)
    elif (
        name not in (source, own.kind)
        and choose_tokenizer(config.data).fingerprint != own.fingerprint
    ):
        raise InputError(
            f"data.tokenizer={name} gives other ids than the tokenizer of "
            f"model.pretrained={source}; leave the key out"
        )
    return own, generation


def _saved_tokenizer(config: Config, checkpoint: Checkpoint) -> "Tokenizer":
    """If `data.tokenizer` names another tokenizer than the saved one, it must give the same ids."""
    from runner.data.preprocessing.corpus import choose_tokenizer
    from runner.data.tokenizers.tokenizer import load_saved_tokenizer

    saved, name = checkpoint.manifest, checkpoint.manifest.config["data.tokenizer"]
    if (
        config.data.tokenizer != name
        and choose_tokenizer(config.data).fingerprint != saved.tokenizer
    ):
        raise InputError(
            f"data.tokenizer={config.data.tokenizer} gives other ids than the "
            f"data.tokenizer={name} that {checkpoint.folder} was trained with; use that one"
        )
    return load_saved_tokenizer(checkpoint.folder / TOKENIZER)


def _build_on_meta(config: Config, pretrained: tuple[Path, ...]) -> None:
    """Build the model on the meta device, to catch errors in it or its weight files early."""
    from runner.assembly import get_model, whole_tensors
    from runner.checkpoint.pretrained import PretrainedWeights
    from runner.parallel.mesh import Mesh

    get_model(config, Mesh(config.parallel, device="meta"), wrap_with_ddp=False)
    if pretrained:
        shapes = {name: tensor.shape for name, tensor in whole_tensors(config).items()}
        PretrainedWeights(pretrained, config.model).check(shapes)
