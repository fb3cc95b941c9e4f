"""Preparing a job once, before its ranks start: tokenizer, data, downloads and final checks."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, TypeVar

from runner.config.exact import exact_defaults
from runner.config.migrations import earlier_tokens_advice
from runner.config.request import Request
from runner.config.rules import layout_problems, model_problems, objective_problems
from runner.config.schema import Config
from runner.config.timeline import seq_lens
from runner.errors import InputError
from runner.job.selection import source_for_model
from runner.job.teacher import PreparedTeacher, prepare_teacher
from runner.job.vocabulary import vocab_size, vocabulary_of
from runner.launch.ranks import prepare_to_run, run_on_ranks
from runner.resolve.sources import source_of
from runner.resolve.teacher import teacher_problems
from runner.weights.selection import named_source
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint, origin_of

if TYPE_CHECKING:
    from runner.data.preprocessing.corpus import Corpus
    from runner.distributed.mesh import Mesh
    from runner.tokenizers.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    config: Config  # with the vocabulary, the positions, the length and each `auto` filled in
    source: WeightSource | None  # without one, the weights are initialized
    tokenizer: "Tokenizer"
    corpus: "Corpus | None"
    teacher: PreparedTeacher | None = None  # under objective=distill

    @property
    def origin(self) -> LockstepCheckpoint | None:
        return origin_of(self.source)

    @property
    def resumes(self) -> bool:
        """Whether it trains on from the whole state of `origin`, and not just its weights."""
        return self.origin is not None and self.origin.is_continued(self.config)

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
    yield from objective_problems(config)
    yield from layout_problems(config)
    yield from teacher_problems(config)
    for name in config.from_environment:
        if name.startswith("data.chat_template_kwargs"):
            yield (
                f"{name} is saved with the tokenizer and so reaches every export, which a value "
                "from the environment must not; give the value itself"
            )
    if config.purpose.needs_weights and named_source(config) is None:
        yield f"task={config.task} needs weights; set checkpoint.load to a run or a checkpoint"


def prepare_job(request: Request) -> Job:
    """Do the checks that need the data, a download or torch."""
    config, purpose = request.config, request.config.purpose
    fallback = ["runner.job.fallback_check"] if config.model.transformers else []
    prepare_to_run(config, preload=["runner.train.loop", "runner.assembly", *fallback])
    from runner.data.preprocessing.corpus import tokenizer_of_job
    from runner.job.automatic import with_automatic_choices
    from runner.job.framing import check_datasets, with_known_length
    from runner.job.ranks_at_hand import with_dp_at_hand
    from runner.launch.init_distributed import choose_device

    source, corpus = source_of(config), None
    vocabulary = vocabulary_of(source, config)
    if source is not None and purpose.loads_weights:
        source = source.fetched(config)
    if purpose.reads_data:
        request, corpus = _with_corpus(request, vocabulary.tokenizer, origin_of(source))
        config = request.config
    tokenizer = tokenizer_of_job(config.data, vocabulary.tokenizer, corpus, vocabulary.generation)
    size = vocab_size(request, tokenizer, vocabulary)
    positions = config.model.max_positions or max(seq_lens(config))
    device = choose_device(config) if purpose.loads_weights else config.device
    if device != config.device:
        request = request.replace({"from_machine": [*config.from_machine, "device"]})
    request = request.replace(
        {"model.vocab_size": size, "model.max_positions": positions, "device": device}
    )
    config = request.replace(exact_defaults(request.config)).config
    if source is not None:
        config = source.completed(config, tokenizer, corpus)
    if corpus is not None:
        config = with_known_length(config, corpus)
        check_datasets(config, corpus)
    config = with_automatic_choices(with_dp_at_hand(config))
    _build_on_meta(config)
    if source is not None and purpose.loads_weights:
        source = source_for_model(source, config)
    teacher = prepare_teacher(request, config, tokenizer, origin_of(source))
    return Job(config, source, tokenizer, corpus, teacher)


def _with_corpus(
    request: Request, tokenizer: "Tokenizer | None", origin: LockstepCheckpoint | None
) -> "tuple[Request, Corpus]":
    """The data as tokens, and the request with the keys that depend on what it holds."""
    from runner.data.preprocessing.corpus import prepare_corpus
    from runner.job.framing import split_of_own_data, with_framing
    from runner.tokenizers.chat_template import prints_date

    today = {"data.chat_date": request.config.data.chat_date or str(date.today())}
    try:
        corpus = prepare_corpus(request.replace(today).config.data, tokenizer)
    except InputError as error:
        if origin is None or not origin.whole_state:
            raise
        raise InputError(
            f"{error}{earlier_tokens_advice(origin.peek().manifest.config)}"
        ) from error
    if split := split_of_own_data(request, corpus, origin):
        request = request.replace(split)
        corpus = prepare_corpus(request.replace(today).config.data, tokenizer)
    if prints_date(corpus.tokenizer):  # the run keeps its date
        request = request.replace(today)
    return with_framing(request, corpus, origin), corpus


def fetch(request: Request) -> "Tokenizer | None":
    """Download what the weights need, without torch. Returns their tokenizer, if they have one."""
    if (source := source_of(request.config)) is None:
        return None
    tokenizer = vocabulary_of(source, request.config).tokenizer
    if request.config.purpose.loads_weights:
        source.fetched(request.config)
    return tokenizer


def _build_on_meta(config: Config) -> None:
    """Build the model and objective on the meta device, to catch errors before the ranks start."""
    from runner.assembly import get_model
    from runner.distributed.mesh import Mesh
    from runner.job.idle_keys import idle_keys
    from runner.train.objectives import objective_of
    from runner.weights.extended import matching_parameters

    mesh = Mesh(config.parallel, device="meta")
    get_model(config, mesh, wrap_with_ddp=False)
    objective_of(config, mesh)
    matching_parameters(config)
    if problems := list(idle_keys(config)):
        raise InputError.listing(problems)
