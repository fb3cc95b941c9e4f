"""`task=generate`: text from a checkpoint or a pretrained model."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from runner.config.request import Request
from runner.config.task import Task
from runner.files import output_problems
from runner.generation.codec import Codec
from runner.generation.inputs import Prompt, input_problems, output_of, read_prompts
from runner.job.prepare import Job, job_problems, prepare_job

if TYPE_CHECKING:
    from runner.parallel.mesh import Mesh

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    config = request.config
    yield from job_problems(config)
    yield from input_problems(config.generate)
    if config.launcher.name == "slurm" and (mode := config.generate.mode) in (
        "interactive",
        "chat",
    ):
        yield f"generate.mode={mode} needs a terminal; use launcher=local under `srun --pty`"
    if (output := output_of(config.generate)) is not None:
        yield from output_problems("generate.output", str(output))


def main(request: Request) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the text alone
        job = prepare_job(request)
        prompts = read_prompts(job.config.generate, Codec.of(job.config.model, job.tokenizer))
        _mention_sampling_defaults(request, job)
    job.run(functools.partial(_generate, prompts))


def _mention_sampling_defaults(request: Request, job: Job) -> None:
    """The `generate.*` keys decide how to sample, so say what the model would have chosen."""
    fields, config = job.tokenizer.generation.fields, request.config.generate
    names = ("temperature", "top_k", "top_p")
    if fields.get("do_sample") and not any(request.was_typed(f"generate.{n}") for n in names):
        differing = [n for n in names if fields.get(n) not in (None, getattr(config, n))]
        if advice := " ".join(f"generate.{name}={fields[name]}" for name in differing):
            log.info("to sample as the model's generation config says, set %s", advice)


def _generate(prompts: list[Prompt], job: Job, mesh: "Mesh") -> None:
    from runner.generation.modes import run_mode
    from runner.generation.ranks import with_engine
    from runner.job.build import start_model

    config, codec = job.config.generate, Codec.of(job.config.model, job.tokenizer)
    with contextlib.redirect_stdout(sys.stderr):
        model = start_model(job, mesh)
    work = functools.partial(
        run_mode, prompts=prompts, codec=codec, config=config, seed=job.config.seed
    )
    with_engine(work, model, codec, config, pack_weights=True, own_code=job.config.model.own_code)


TASK = Task(main, problems, needs_weights=True, decodes=True, submittable=True)
