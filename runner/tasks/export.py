"""`task=export`: a checkpoint's weights, for other runs and other tools."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from runner.checkpoint.finding import UNFINISHED
from runner.config.request import Request
from runner.config.task import Purpose
from runner.files import output_problems
from runner.job.export import FORMATS
from runner.job.prepare import job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.tasks import Task
from runner.weights.export_folder import is_free, staging

log = logging.getLogger(__name__)


def problems(request: Request) -> Iterator[str]:
    out = request.config.export.out
    yield from job_problems(request.config)
    yield from output_problems("export.out", out, folder=True)
    if out is None:
        yield "task=export needs export.out, the folder to write"
    elif not is_free(Path(out).expanduser()):
        yield f"export.out={out} is not empty; name a new folder"
    yield from FORMATS[request.config.export.format].problems(request.config)


def main(request: Request) -> None:
    job = prepare_job(request)
    export, tokenizer = job.config.export, job.tokenizer
    assert export.out is not None
    out, kind = Path(export.out).expanduser(), FORMATS[export.format]
    if job.origin is not None and not kind.is_checkpoint:
        # Training here has taught the model to end a text with this token.
        tokenizer.generation = tokenizer.generation.also_ending_at(tokenizer.eod)
    # Under torchrun or srun, each rank runs this function, and rank 0 looks after the folder.
    with staging(out, last=kind.marker) if is_rank_0() else contextlib.nullcontext():
        if kind.is_checkpoint or is_rank_0():
            kind.write(job, out / UNFINISHED)
    log.info("wrote %s", out)


TASK = Task(main, problems, Purpose.CONVERT, output_key="export.out")
