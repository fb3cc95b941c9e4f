"""What the launcher works out once, before any worker starts, and hands to the ranks."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.hub import fetch_weights, find_file
from runner.checkpoint.manifest import TOKENIZER
from runner.config.batches import Progress
from runner.config.model_rules import model_problems
from runner.config.request import Request
from runner.config.rules import layout_problems
from runner.config.schema import Config
from runner.config.task import task_named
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
    from runner.data.span_corruption import ids_needed
    from runner.launch.init_distributed import choose_device

    origin, corpus = origin_of(config), None
    tokenizer, pretrained = _tokenizer_of_weights(config), _pretrained_files(config)
    if task.reads_data:
        corpus = prepare_corpus(config.data, tokenizer)
        tokenizer = corpus.tokenizer
    tokenizer = tokenizer or choose_tokenizer(config.data)
    needed = ids_needed(config.model, tokenizer)
    vocab_size = config.model.vocab_size or needed
    if vocab_size < needed:
        raise InputError(
            f"model.vocab_size={vocab_size}, but data.tokenizer={config.data.tokenizer} needs "
            f"{needed} ids; "
            + ("use the model's own tokenizer" if pretrained else "raise it, or leave it out")
        )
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
    _pretrained_files(request.config)
    return _tokenizer_of_weights(request.config)


def _pretrained_files(config: Config) -> tuple[Path, ...]:
    """There are none to fetch once a checkpoint outranks them, or for a task that reads none."""
    source = config.model.pretrained
    if source is None or origin_of(config) or not task_named(config.task).loads_weights:
        return ()
    return tuple(fetch_weights(source))


def _tokenizer_of_weights(config: Config) -> "Tokenizer | None":
    if (origin := origin_of(config)) is not None:
        return _saved_tokenizer(config, origin.peek())
    source = config.model.pretrained
    return None if source is None else _pretrained_tokenizer(config, source)


def _pretrained_tokenizer(config: Config, source: str) -> "Tokenizer | None":
    """The model's own, if it has one. One of another name must give the same ids."""
    from runner.data.preprocessing.corpus import choose_tokenizer
    from runner.data.tokenizers.tokenizer import load_tokenizer

    name = config.data.tokenizer
    if find_file(source, "tokenizer.json") is None:
        if name in ("byte", "char") and any(find_file(source, file) for file in OLD_TOKENIZERS):
            raise InputError(
                f"model.pretrained={source} has its tokenizer only in an older format; "
                "`save_pretrained` of a transformers tokenizer writes the tokenizer.json it needs"
            )
        log.warning("%s has no tokenizer.json, so it runs with data.tokenizer=%s", source, name)
        return None
    own = load_tokenizer(source, "model.pretrained")
    if (
        name not in (source, own.kind)
        and choose_tokenizer(config.data).fingerprint != own.fingerprint
    ):
        raise InputError(
            f"data.tokenizer={name} gives other ids than the tokenizer of "
            f"model.pretrained={source}; leave the key out"
        )
    return own


def _saved_tokenizer(config: Config, checkpoint: Checkpoint) -> "Tokenizer":
    """The checkpoint's own. One of another name must give the same ids."""
    from runner.data.preprocessing.corpus import choose_tokenizer
    from runner.data.tokenizers.tokenizer import load_saved_tokenizer

    saved, name = checkpoint.manifest, checkpoint.manifest.config["data.tokenizer"]
    if (
        config.data.tokenizer != name
        and choose_tokenizer(config.data).fingerprint != saved.tokenizer
    ):
        raise InputError(
            f"data.tokenizer={config.data.tokenizer} gives other ids than the "
            f"data.tokenizer={name} that {checkpoint.folder} learned with; use that one"
        )
    return load_saved_tokenizer(checkpoint.folder / TOKENIZER)


def _build_on_meta(config: Config, pretrained: tuple[Path, ...]) -> None:
    from runner.assembly import get_model, whole_tensors
    from runner.checkpoint.pretrained import PretrainedWeights
    from runner.parallel.mesh import Mesh

    get_model(config, Mesh(config.parallel, device="meta"), wrap_with_ddp=False)
    if pretrained:
        shapes = {name: tensor.shape for name, tensor in whole_tensors(config).items()}
        PretrainedWeights(pretrained, config.model).check(shapes)
