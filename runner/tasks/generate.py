"""`task=generate`: text from a checkpoint or a pretrained model."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from runner.config.request import Request
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError
from runner.files import output_problems
from runner.inference.codec import Codec
from runner.inference.modes import OutputFile
from runner.inference.prompts import input_problems, read_prompts
from runner.job.prepare import job_problems, prepare_job
from runner.tasks import Task
from runner.tracking.runs.records import JobRecords, JobSpec


def problems(request: Request) -> Iterator[str]:
    config, mode = request.config, request.config.generate.mode
    yield from job_problems(config)
    yield from input_problems(config.generate)
    if config.launcher.name == "slurm" and mode in ("interactive", "chat"):
        yield f"generate.mode={mode} needs a terminal; use launcher=local under `srun --pty`"
    yield from output_problems("generate.output", config.generate.output)


def main(request: Request) -> None:
    output = OutputFile.of(request.config.generate, _sweep_point_folder(request.config))
    if output and not output.is_given and not os.access(folder := output.path.parent, os.W_OK):
        raise InputError(f"{folder} may not be written to; set generate.output to a file elsewhere")
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the text alone
        job = prepare_job(request)
        prompts = read_prompts(job.config.generate, Codec.of(job.config.model, job.tokenizer))
    from runner.job.decoding import generate

    job.run(functools.partial(generate, prompts, output))


def _sweep_point_folder(config: Config) -> Path | None:
    records = JobRecords(Path(config.run_dir), config.task)
    spec = records.read(JobSpec)
    return records.folder if spec and spec.swept else None


TASK = Task(main, problems, Purpose.GENERATE, output_key="generate.output")
