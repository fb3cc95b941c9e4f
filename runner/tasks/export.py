"""`task=export`: a checkpoint's weights, for other runs and other tools."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config import keys
from runner.config.files import output_problems
from runner.config.request import Request
from runner.launch.ranks import run_on_ranks
from runner.tasks.job import Job, job_problems, prepare_job

if TYPE_CHECKING:
    from runner.parallel.mesh import Mesh


def problems(request: Request) -> Iterator[str]:
    out = request.config.export.out
    yield from job_problems(request.config, needs_weights=True)
    yield from output_problems("export.out", out, folder=True)
    if out is None:
        yield "task=export needs export.out, the folder to write"
    elif Path(out).expanduser().is_dir() and any(Path(out).expanduser().iterdir()):
        yield f"export.out={out} is not empty; name a new folder"


def main(request: Request) -> None:
    job = prepare_job(request, with_data=False)
    run_on_ranks(functools.partial(_write_release, job), job.config)


def _write_release(job: Job, mesh: "Mesh") -> None:
    from runner.checkpoint.loading import weight_parts
    from runner.checkpoint.manifest import Manifest
    from runner.checkpoint.saving import Saver
    from runner.parallel.precision import DTYPES
    from runner.tasks.start import open_origin, start_model

    config, checkpoint = job.config, open_origin(job, mesh)
    assert config.export.out is not None
    weights = weight_parts(start_model(job, mesh, checkpoint).shards)
    dtype = DTYPES[config.export.dtype]
    parts = {
        key: replace(part, values=part.values.to(dtype))
        if part.values.is_floating_point()
        else part
        for key, part in weights.items()
    }
    manifest = Manifest(
        step=0, config=keys.values(config), tokenizer=job.tokenizer.fingerprint, data=""
    )
    manifest = (checkpoint.manifest if checkpoint else manifest).model_copy(
        update={"release": True, "state": {}}
    )
    saver = Saver(Path(config.export.out).expanduser(), config.checkpoint, job.tokenizer, mesh)
    saver.save(parts, manifest, prune=False)
    saver.wait()
