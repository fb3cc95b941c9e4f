"""`task=export`: a checkpoint's weights, for other runs and other tools."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.export_folder import is_free, staging, write_failure
from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.names import TRACKER, UNFINISHED
from runner.config import keys
from runner.config.parallel import ParallelConfig
from runner.config.request import Request
from runner.config.task import Task
from runner.data.tokenizers.repository import MODEL_CONFIG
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
    elif not is_free(Path(out).expanduser()):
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
    # Under torchrun or srun, each rank runs this function, and rank 0 looks after the folder.
    with (
        staging(out, last=(MODEL_CONFIG, DESCRIPTION, TRACKER))
        if is_rank_0()
        else contextlib.nullcontext()
    ):
        if job.config.export.format == "release":
            job.run(functools.partial(_write_release, out / UNFINISHED))
        elif is_rank_0():
            _write_in_one_process(job, out / UNFINISHED)
    log.info("wrote %s", out)


def _write_in_one_process(job: Job, folder: Path) -> None:
    """The model is never built, so the layout doesn't matter."""
    from runner.job.build import load_origin
    from runner.parallel.mesh import Mesh

    if job.origin is None:
        _write_folder(job, folder, None)
    else:
        load_origin(job, Mesh(ParallelConfig()), functools.partial(_write_folder, job, folder))


def _write_folder(job: Job, folder: Path, checkpoint: Checkpoint | None) -> None:
    from runner.checkpoint.exporting import as_transformers_has_them, write_safetensors

    config, tokenizer = job.config, job.tokenizer
    if checkpoint is not None:  # training here has taught the model to end a text with this token
        tokenizer.generation = tokenizer.generation.also_ending_at(tokenizer.eod)
    description: dict[str, Any]
    if config.export.format == "hf":
        write_safetensors(as_transformers_has_them(config.model, _weights(job, checkpoint)), folder)
        name, description = MODEL_CONFIG, _model_config(job)
    else:
        write_safetensors(_weights(job, checkpoint), folder)
        name = DESCRIPTION
        description = {"format_version": DESCRIPTION_VERSION, "model": config.model.model_dump()}
    tokenizer.save(folder)
    write_atomically(folder / name, json.dumps(description, indent=2) + "\n")


def _model_config(job: Job) -> dict[str, Any]:
    """The fields of config.json. A pretrained model's own token ids replace the tokenizer's."""
    tokenizer, model = job.tokenizer, job.config.model
    token_ids = {
        "bos_token_id": tokenizer.eod if tokenizer.bos is None else tokenizer.bos,
        "eos_token_id": tokenizer.eod,
    }
    if tokenizer.pad is not None and tokenizer.pad < model.vocabulary:
        token_ids["pad_token_id"] = tokenizer.pad
    dtype = {"torch_dtype": DTYPE_NAMES[job.config.export.dtype]}
    return token_ids | fields_of(model) | tokenizer.generation.token_ids | dtype


def _weights(job: Job, checkpoint: Checkpoint | None) -> "Iterator[tuple[str, Tensor]]":
    """Yield each unsharded tensor in `export.dtype`, reading one at a time."""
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
    try:
        with Saver(out, config.checkpoint, job.tokenizer, mesh) as saver:
            saver.save(parts, manifest)
    except RunError as error:  # the saver's own advice is about resuming a run
        if not isinstance(error.__cause__, OSError):
            raise
        raise write_failure(out.parent, error.__cause__) from error


TASK = Task(main, problems, needs_weights=True, submittable=True)
