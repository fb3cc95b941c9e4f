"""`task=serve`: generation over HTTP, in Megatron's protocol and OpenAI's."""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.request import Request
from runner.config.task import Purpose
from runner.inference.codec import Codec
from runner.inference.options import model_defaults
from runner.inference.serving.access import access_problems, listen
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.launch.signals import STOP_SIGNALS, handling
from runner.tasks import Task
from runner.tokenizers.generation_config import DecodingDefaults
from runner.tokenizers.repository import without_revision

if TYPE_CHECKING:
    from runner.distributed.mesh import Mesh
    from runner.inference.ranks import DistributedEngine


def problems(request: Request) -> Iterator[str]:
    yield from job_problems(request.config)
    yield from access_problems(request.config.serve)
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        yield "task=serve needs FastAPI and uvicorn; pip install 'lockstep-runner[serve]'"


def main(request: Request) -> None:
    if is_rank_0():
        listen(request.config.serve).close()  # to report a port in use before the weights load
    job = prepare_job(request)
    defaults = model_defaults(job.config.generate, job.tokenizer.generation)
    job.run(functools.partial(_serve, defaults))


def _serve(defaults: DecodingDefaults, job: Job, mesh: "Mesh") -> None:
    from runner.inference.ranks import with_engine
    from runner.job.build import start_model
    from runner.kernels.cpu import limit_kernel_caches

    limit_kernel_caches()
    config, codec = job.config, Codec.of(job.config.model, job.tokenizer)
    model = start_model(job, mesh)
    signals: list[int] = []

    def answer(engine: "DistributedEngine") -> None:
        from runner.inference.serving.protocol import Admission
        from runner.inference.serving.server import serve

        admission = Admission(codec, config.serve, defaults)
        serve(engine, admission, _model_name(job), lambda: bool(signals))

    with handling(STOP_SIGNALS, signals.append):  # the other ranks stop when rank 0 tells them
        own_code = config.model.own_code
        with_engine(answer, model, codec, config.generate, pack_weights=True, own_code=own_code)


def _model_name(job: Job) -> str:
    """The last part of the weights' path, or their hub id without its revision."""
    assert job.source is not None
    name = without_revision(job.source.path)
    path = Path(name).expanduser()
    return path.resolve().name if path.exists() else name


TASK = Task(main, problems, Purpose.GENERATE)
