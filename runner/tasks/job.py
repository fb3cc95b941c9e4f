"""What the launcher works out once, before any worker starts, and hands to the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.manifest import TOKENIZER
from runner.config.batches import Progress
from runner.config.errors import InputError
from runner.config.model_rules import model_problems
from runner.config.request import Request
from runner.config.rules import layout_problems
from runner.config.schema import Config
from runner.launch.ranks import prepare_to_run
from runner.tasks.origin import Origin, origin_of

if TYPE_CHECKING:
    from runner.data.corpus import Corpus
    from runner.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    config: Config  # with the vocabulary and the positions filled in
    origin: Origin | None
    tokenizer: "Tokenizer"
    corpus: "Corpus | None"

    @property
    def data(self) -> "Corpus":
        assert self.corpus is not None, "this job was prepared without data"
        return self.corpus


def job_problems(config: Config, *, needs_weights: bool = False) -> Iterator[str]:
    """What is wrong with the model, the layout or the source of the weights."""
    yield from model_problems(config)
    yield from layout_problems(config)
    if needs_weights and origin_of(config) is None and config.model.pretrained is None:
        yield f"task={config.task} needs weights; set checkpoint.load to a run or a checkpoint"


def prepare_job(request: Request, *, with_data: bool = True) -> Job:
    """Do the checks that need the data, a download or torch."""
    config = request.config
    prepare_to_run(config)
    from runner.data.corpus import choose_tokenizer, prepare_corpus
    from runner.data.datasets import build_datasets
    from runner.data.iterators import sample_counts
    from runner.data.objectives import ids_needed

    origin, tokenizer, corpus = origin_of(config), None, None
    if origin is not None:
        tokenizer = _saved_tokenizer(config, origin.peek())
    if with_data:
        corpus = prepare_corpus(config.data, tokenizer)
        tokenizer = corpus.tokenizer
    tokenizer = tokenizer or choose_tokenizer(config.data)
    needed = ids_needed(config.model, tokenizer)
    vocab_size = config.model.vocab_size or needed
    if vocab_size < needed:
        raise InputError(
            f"model.vocab_size={vocab_size}, but data.tokenizer={config.data.tokenizer} needs "
            f"{needed} ids; raise it, or leave it out"
        )
    positions = config.model.max_positions or config.data.seq_len
    config = request.replace(
        {"model.vocab_size": vocab_size, "model.max_positions": positions}
    ).config
    if corpus is not None:
        build_datasets(config, corpus, sample_counts(config, Progress()))
    _build_on_meta(config)
    return Job(config, origin, tokenizer, corpus)


def _saved_tokenizer(config: Config, checkpoint: Checkpoint) -> "Tokenizer":
    """The checkpoint's own. One of another name must give the same ids."""
    from runner.data.corpus import choose_tokenizer
    from runner.data.tokenizer import load_saved_tokenizer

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


def _build_on_meta(config: Config) -> None:
    from runner.assembly import get_model
    from runner.parallel.mesh import Mesh

    get_model(config, Mesh(config.parallel, device="meta"), wrap_with_ddp=False)
