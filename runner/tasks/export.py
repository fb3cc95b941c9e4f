"""`task=export`: a checkpoint's weights, for other runs and other tools."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.finding import TRACKER, UNFINISHED
from runner.config import keys
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.sharing import PublicView
from runner.config.task import Purpose
from runner.errors import InputError, RunError
from runner.files import output_problems, write_atomically
from runner.job.prepare import Job, job_problems, prepare_job
from runner.launch.ranks import is_rank_0
from runner.lora.peft_export import write_adapter
from runner.lora.peft_folder import ADAPTER_CONFIG
from runner.lora.sources import Merged, without_lora
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of
from runner.tasks import Task
from runner.tokenizers.repository import MODEL_CONFIG
from runner.weights.export_folder import is_free, staging, write_failure
from runner.weights.sources.exported import DESCRIPTION, write_description

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Mesh

log = logging.getLogger(__name__)

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def problems(request: Request) -> Iterator[str]:
    out = request.config.export.out
    yield from job_problems(request.config)
    yield from output_problems("export.out", out, folder=True)
    if out is None:
        yield "task=export needs export.out, the folder to write"
    elif not is_free(Path(out).expanduser()):
        yield f"export.out={out} is not empty; name a new folder"
    if request.config.export.format == "peft" and not request.config.model.lora.rank:
        yield "export.format=peft writes LoRA adapters, and these weights have none; use hf"
    if request.config.export.format in ("hf", "peft"):
        try:
            fields_of(request.config.model)
        except MismatchError as error:
            yield (
                f"transformers has no architecture for this model: {error}. "
                "export.format=safetensors writes its weights under Lockstep's own names"
            )


def main(request: Request) -> None:
    job = prepare_job(request)
    export, tokenizer = job.config.export, job.tokenizer
    assert export.out is not None
    out = Path(export.out).expanduser()
    if job.origin is not None and export.format != "release":
        # Training here has taught the model to end a text with this token.
        tokenizer.generation = tokenizer.generation.also_ending_at(tokenizer.eod)
    # Under torchrun or srun, each rank runs this function, and rank 0 looks after the folder.
    with (
        staging(out, last=(MODEL_CONFIG, ADAPTER_CONFIG, DESCRIPTION, TRACKER))
        if is_rank_0()
        else contextlib.nullcontext()
    ):
        if export.format == "release":
            _merged(job).run(functools.partial(_write_release, out / UNFINISHED))
        elif export.format == "peft" and is_rank_0():
            write_adapter(job, out / UNFINISHED, functools.partial(_rounded, dtype=export.dtype))
        elif is_rank_0():
            _write_in_one_process(_merged(job), out / UNFINISHED)
    log.info("wrote %s", out)


def _merged(job: Job) -> Job:
    """The job with its adapters, if it has any, merged into their base."""
    if job.base is None or job.source is None:
        return job
    source = Merged(job.source.key, job.source.path, job.base, job.source, job.config)
    return replace(job, config=without_lora(job.config), source=source, base=None)


def _write_in_one_process(job: Job, folder: Path) -> None:
    """The model is never built, so the layout doesn't matter."""
    from runner.distributed.mesh import Group

    assert job.source is not None
    job.source.load(job.config, Group(), functools.partial(_write_folder, job, folder))


def _write_folder(job: Job, folder: Path, weights: "Weights") -> None:
    from runner.tokenizers.exporting import keep_ids_in_transformers
    from runner.weights.exporting import as_transformers_has_them, write_safetensors

    config, tensors = job.config, _tensors(job.config, weights)
    job.tokenizer.save(folder)
    if config.export.format == "hf":
        write_safetensors(as_transformers_has_them(config.model, tensors), folder)
        write_atomically(folder / MODEL_CONFIG, json.dumps(_model_config(job), indent=2) + "\n")
        keep_ids_in_transformers(job.tokenizer, folder)
    else:
        write_safetensors(tensors, folder)
        write_description(_exported_keys(config), folder)


def _exported_keys(config: Config) -> dict[str, Any]:
    values = keys.values(config)
    exported = PublicView(values).exported()
    for key, value in exported.items():
        if value != values[key] and key != "data.tokenizer":  # whose files are in the export
            log.info("the export has %s; give the value when loading it", keys.spell(key, value))
    return exported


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


def _tensors(config: Config, weights: "Weights") -> "Iterator[tuple[str, Tensor]]":
    """Yield each unsharded tensor in `export.dtype`, reading one at a time."""
    import torch

    from runner.assembly import whole_tensors
    from runner.checkpoint.tensors import TensorSlice
    from runner.distributed.placement import whole

    for name, tensor in whole_tensors(config).items():
        values = torch.empty_like(tensor, device="cpu")
        weights.read(name, TensorSlice(values, whole(tensor.shape), tuple(tensor.shape)))
        yield name, _rounded(name, values, config.export.dtype)


def _rounded(name: str, tensor: "Tensor", dtype: str) -> "Tensor":
    from runner.checkpoint.tensors import refuse_overflowed
    from runner.kernels.precision import DTYPES

    refuse_overflowed(name, tensor)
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
        step=checkpoint.manifest.step if checkpoint else 0,
        release=True,
        config=_exported_keys(config),
        tokenizer=job.tokenizer.fingerprint,
        data="",
    )
    try:
        with Saver(out, config.checkpoint, job.tokenizer, mesh) as saver:
            saver.save(parts, manifest)
    except RunError as error:  # the saver's own advice is about resuming a run
        if not isinstance(error.__cause__, OSError):
            raise
        raise write_failure(out.parent, error.__cause__) from error


TASK = Task(main, problems, Purpose.CONVERT, output_key="export.out")
