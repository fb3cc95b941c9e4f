"""`task=export`: a checkpoint's weights, for other runs and other tools."""

import functools
import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.hub import CONFIG
from runner.config import keys
from runner.config.parallel import ParallelConfig
from runner.config.request import Request
from runner.config.task import Task
from runner.errors import InputError, RunError
from runner.files import output_problems, write_atomically
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of

if TYPE_CHECKING:
    from torch import Tensor

    from runner.parallel.mesh import Mesh

log = logging.getLogger(__name__)

DESCRIPTION = "lockstep.json"  # beside plain safetensors
DESCRIPTION_VERSION = 1
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def problems(request: Request) -> Iterator[str]:
    out = request.config.export.out
    yield from job_problems(request.config)
    yield from output_problems("export.out", out, folder=True)
    if out is None:
        yield "task=export needs export.out, the folder to write"
    elif Path(out).expanduser().is_dir() and any(Path(out).expanduser().iterdir()):
        yield f"export.out={out} is not empty; name a new folder"
    if request.config.export.format == "hf":
        try:
            fields_of(request.config.model)
        except MismatchError as error:
            yield (
                f"transformers has no architecture for this model: {error}. "
                "export.format=safetensors writes its weights under Lockstep's own names"
            )


def main(request: Request) -> None:
    job = prepare_job(request)
    assert job.config.export.out is not None
    out = Path(job.config.export.out).expanduser()
    if job.config.export.format == "release":
        job.run(functools.partial(_write_release, out))
    elif is_rank_0():
        _write_or_leave_empty(job, out)
    log.info("wrote %s", out)


def _write_or_leave_empty(job: Job, out: Path) -> None:
    from runner.job.build import load_origin
    from runner.parallel.mesh import Mesh

    existed = out.exists()
    draft = out / ".unfinished"
    try:
        draft.mkdir(parents=True)
        if job.origin is None:
            _write_folder(job, draft, None)
        else:
            load_origin(job, Mesh(ParallelConfig()), functools.partial(_write_folder, job, draft))
        for file in sorted(draft.iterdir(), key=lambda file: file.name in (CONFIG, DESCRIPTION)):
            file.rename(out / file.name)
    except OSError as error:
        raise RunError(f"writing export.out={out} failed: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if not existed and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def _write_folder(job: Job, folder: Path, checkpoint: Checkpoint | None) -> None:
    """One process does it, whatever the layout, as it never builds the model."""
    from runner.checkpoint.exporting import as_transformers_has_them, write_safetensors

    config, tokenizer = job.config, job.tokenizer
    description: dict[str, Any]
    if config.export.format == "hf":
        write_safetensors(as_transformers_has_them(config.model, _weights(job, checkpoint)), folder)
        name, description = CONFIG, fields_of(config.model)
        description |= {
            "bos_token_id": tokenizer.eod if tokenizer.bos is None else tokenizer.bos,
            "eos_token_id": tokenizer.eod,
            "torch_dtype": DTYPE_NAMES[config.export.dtype],
        }
    else:
        write_safetensors(_weights(job, checkpoint), folder)
        name = DESCRIPTION
        description = {"format_version": DESCRIPTION_VERSION, "model": config.model.model_dump()}
    tokenizer.save(folder)
    write_atomically(folder / name, json.dumps(description, indent=2) + "\n")


def _weights(job: Job, checkpoint: Checkpoint | None) -> "Iterator[tuple[str, Tensor]]":
    """Each tensor whole, in `export.dtype`, read only when it is asked for."""
    import torch

    from runner.assembly import whole_tensors
    from runner.checkpoint.loading import read, weight_key
    from runner.checkpoint.pretrained import PretrainedWeights
    from runner.checkpoint.tensors import Part
    from runner.parallel.placement import whole

    config = job.config
    pretrained = PretrainedWeights(job.pretrained, config.model)
    for name, tensor in whole_tensors(config).items():
        part = Part(
            torch.empty_like(tensor, device="cpu"), whole(tensor.shape), tuple(tensor.shape)
        )
        if checkpoint is None:
            pretrained.read(name, part)
        else:
            read(checkpoint, weight_key(checkpoint, name, config.checkpoint.weights), part)
        yield name, _rounded(name, part.values, config.export.dtype)


def _rounded(name: str, tensor: "Tensor", dtype: str) -> "Tensor":
    from runner.kernels.precision import DTYPES

    rounded = tensor.to(DTYPES[dtype]) if tensor.is_floating_point() else tensor
    if dtype == "fp16" and (rounded.isinf() & tensor.isfinite()).any():
        raise InputError(f"{name} has values too large for export.dtype=fp16; use bf16 or fp32")
    return rounded


def _write_release(out: Path, job: Job, mesh: "Mesh") -> None:
    from runner.checkpoint.loading import weight_parts
    from runner.checkpoint.manifest import Manifest
    from runner.checkpoint.saving import Saver
    from runner.job.build import load_model

    config, (model, checkpoint) = job.config, load_model(job, mesh)
    weights = weight_parts(model.shards)
    parts = {
        key: replace(part, values=_rounded(key, part.values, config.export.dtype))
        for key, part in weights.items()
    }
    manifest = Manifest(
        step=0, config=keys.values(config), tokenizer=job.tokenizer.fingerprint, data=""
    )
    manifest = (checkpoint.manifest if checkpoint else manifest).model_copy(
        update={"release": True, "state": {}}
    )
    with Saver(out, config.checkpoint, job.tokenizer, mesh) as saver:
        saver.save(parts, manifest)


TASK = Task(main, problems, needs_weights=True, submittable=True)
