"""`task=generate`: text from a checkpoint or a pretrained model."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError
from runner.files import output_problems
from runner.inference.codec import Codec
from runner.inference.modes import OutputFile
from runner.inference.prompts import Prompt, input_problems, read_prompts
from runner.job.prepare import Job, job_problems, prepare_job
from runner.tasks import Task
from runner.tracking.runs.records import JobRecords, JobSpec

if TYPE_CHECKING:
    from runner.distributed.mesh import Mesh


def problems(request: Request) -> Iterator[str]:
    config = request.config
    yield from job_problems(config)
    yield from input_problems(config.generate)
    if config.launcher.name == "slurm" and (mode := config.generate.mode) in (
        "interactive",
        "chat",
    ):
        yield f"generate.mode={mode} needs a terminal; use launcher=local under `srun --pty`"
    yield from output_problems("generate.output", config.generate.output)


def main(request: Request) -> None:
    output = OutputFile.of(request.config.generate, _sweep_point_folder(request.config))
    if output and not output.is_given:
        _check_default_folder(output.path.parent)
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the text alone
        job = prepare_job(request)
        prompts = read_prompts(job.config.generate, Codec.of(job.config.model, job.tokenizer))
    job.run(functools.partial(_generate, prompts, output))


def _sweep_point_folder(config: Config) -> Path | None:
    records = JobRecords(Path(config.run_dir), config.task)
    spec = records.read(JobSpec)
    return records.folder if spec and spec.swept else None


def _check_default_folder(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} may not be written to; set generate.output to a file elsewhere")


def _generate(prompts: list[Prompt], output: OutputFile | None, job: Job, mesh: "Mesh") -> None:
    from runner.inference.modes import run_mode
    from runner.inference.ranks import with_engine
    from runner.job.build import start_model

    config, codec = job.config.generate, Codec.of(job.config.model, job.tokenizer)
    with contextlib.redirect_stdout(sys.stderr):
        model = start_model(job, mesh)
    work = functools.partial(
        run_mode, prompts=prompts, codec=codec, config=config, seed=job.config.seed, output=output
    )
    with_engine(work, model, codec, config, pack_weights=True, own_code=job.config.model.own_code)


TASK = Task(main, problems, Purpose.GENERATE, output_key="generate.output")
