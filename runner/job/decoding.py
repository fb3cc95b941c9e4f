"""What each rank does in `task=generate` and `task=serve`: load the model, and decode with it."""

import contextlib
import functools
import sys
from pathlib import Path

from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.engine import Engine
from runner.inference.modes import OutputFile, run_mode
from runner.inference.prompter import Prompt
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.job.prepare import Job
from runner.kernels.cpu import limit_kernel_caches
from runner.launch.signals import STOP_SIGNALS, handling
from runner.tokenizers.generation_config import DecodingDefaults
from runner.tokenizers.repository import without_revision


def generate(prompts: list[Prompt], output: OutputFile | None, job: Job, mesh: Mesh) -> None:
    config, codec = job.config, Codec.of(job.config.model, job.tokenizer)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the text alone
        model = start_model(job, mesh)
    work = functools.partial(run_mode, prompts, output, codec, config.generate, config.seed)
    with_engine(work, model, codec, config, pack_weights=True)


def serve(defaults: DecodingDefaults, job: Job, mesh: Mesh) -> None:
    limit_kernel_caches()
    config, codec = job.config, Codec.of(job.config.model, job.tokenizer)
    model = start_model(job, mesh)
    signals: list[int] = []

    def answer(engine: Engine) -> None:
        from runner.inference.serving import protocol, server  # which need the `serve` extra

        admission = protocol.Admission(codec, config.serve, defaults)
        server.serve(engine, admission, _model_name(job), lambda: bool(signals))

    with handling(STOP_SIGNALS, signals.append):  # the other ranks stop when rank 0 tells them
        with_engine(answer, model, codec, config, pack_weights=True)


def _model_name(job: Job) -> str:
    """The last part of the weights' path, or their hub id without its revision."""
    assert job.source is not None
    name = without_revision(job.source.path)
    path = Path(name).expanduser()
    return path.resolve().name if path.exists() else name
