"""`task=serve`: generation over HTTP, in Megatron's protocol and OpenAI's."""

import functools
import importlib.util
from collections.abc import Iterator

from runner.config.request import Request
from runner.config.task import Purpose
from runner.inference.options import model_defaults
from runner.inference.serving.protocol import access_problems, listen
from runner.job.prepare import job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.tasks import Task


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
    from runner.job.decoding import serve

    job.run(functools.partial(serve, defaults))


TASK = Task(main, problems, Purpose.GENERATE)
