"""The formats of `task=export`. To add one, add it to `FORMATS` and to the key `export.format`.

Only `release` builds the model. The others read one whole tensor at a time, in one process.
"""

import functools
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.finding import TRACKER
from runner.checkpoint.manifest import Manifest
from runner.config import keys
from runner.config.schema import Config
from runner.config.sharing import PublicView
from runner.errors import RunError
from runner.files import write_atomically
from runner.job.prepare import Job
from runner.lora.peft_folder import ADAPTER_CONFIG
from runner.lora.sources import Overlay
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of
from runner.tokenizers.repository import MODEL_CONFIG
from runner.weights.export_folder import write_failure
from runner.weights.sources.exported import DESCRIPTION, write_description

if TYPE_CHECKING:
    from runner.distributed.mesh import Mesh

log = logging.getLogger(__name__)

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class ExportFormat:
    write: Callable[[Job, Path], None]  # fills an empty folder
    marker: str  # the file that makes the folder look complete, and so must appear last
    problems: Callable[[Config], Iterator[str]] = lambda config: iter(())  # without torch
    is_checkpoint: bool = False  # all ranks write it, and it keeps the tokenizer as it is


def _write_hf(job: Job, folder: Path) -> None:
    from runner.tokenizers.tokenizer import keep_ids_in_transformers

    job = _merged(job)
    _write_weights(job, folder, their_names=True)
    write_atomically(folder / MODEL_CONFIG, json.dumps(_model_config(job), indent=2) + "\n")
    keep_ids_in_transformers(job.tokenizer, folder)


def _write_safetensors(job: Job, folder: Path) -> None:
    job = _merged(job)
    _write_weights(job, folder, their_names=False)
    write_description(_exported_keys(job.config), folder)


def _write_release(job: Job, folder: Path) -> None:
    _merged(job).run(functools.partial(_save_release, folder))


def _write_peft(job: Job, folder: Path) -> None:
    assert isinstance(job.source, Overlay)
    job.source.write_peft(job.config, folder)
    job.tokenizer.save(folder)


def _hf_problems(config: Config) -> Iterator[str]:
    try:
        fields_of(config.model)
    except MismatchError as error:
        yield (
            f"transformers has no architecture for this model: {error}. "
            "export.format=safetensors writes its weights under Lockstep's own names"
        )


def _peft_problems(config: Config) -> Iterator[str]:
    if not config.model.lora.rank:
        yield "export.format=peft writes LoRA adapters, and these weights have none; use hf"
    yield from _hf_problems(config)


FORMATS = {
    "hf": ExportFormat(_write_hf, MODEL_CONFIG, _hf_problems),
    "safetensors": ExportFormat(_write_safetensors, DESCRIPTION),
    "release": ExportFormat(_write_release, TRACKER, is_checkpoint=True),
    "peft": ExportFormat(_write_peft, ADAPTER_CONFIG, _peft_problems),
}


def _merged(job: Job) -> Job:
    assert job.source is not None
    source, config = job.source.merged(job.config)
    return replace(job, source=source, config=config)


def _write_weights(job: Job, folder: Path, *, their_names: bool) -> None:
    """The tokenizer and the tensors, as `transformers` has them or under our own names."""
    from runner.distributed.groups import Group
    from runner.models.describe import whole_tensors
    from runner.transforms import all_transforms
    from runner.weights import exporting

    assert job.source is not None
    config, declared = job.config, whole_tensors(job.config, all_transforms())
    model, dtype, in_fp32 = config.model, config.export.dtype, config.model.family.fp32_weights
    job.tokenizer.save(folder)
    for attempt in job.source.attempts(config, Group()):
        with attempt as weights:
            if their_names and model.transformers is not None:
                from runner.weights.fallback import exported_by_block

                tensors = exported_by_block(weights, declared, model, dtype)
            else:
                tensors = exporting.exported_tensors(weights, declared, dtype, in_fp32)
                if their_names:
                    tensors = exporting.as_transformers_has_them(model, tensors)
            exporting.write_safetensors(tensors, folder)


def _save_release(out: Path, job: Job, mesh: "Mesh") -> None:
    from runner.checkpoint.saving import Saver
    from runner.checkpoint.tensors import weight_parts
    from runner.job.build import load_model
    from runner.weights.exporting import rounded

    config, (model, weights) = job.config, load_model(job, mesh)
    checkpoint = weights.checkpoint if weights else None
    in_fp32 = config.model.family.fp32_weights
    parts = {
        key: replace(part, values=rounded(key, part.values, config.export.dtype, in_fp32))
        for key, part in weight_parts(model.shards).items()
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
    token_ids = {"bos_token_id": tokenizer.begin, "eos_token_id": tokenizer.eod}
    if tokenizer.pad is not None and tokenizer.pad < model.vocabulary:
        token_ids["pad_token_id"] = tokenizer.pad
    dtype = {"torch_dtype": DTYPE_NAMES[job.config.export.dtype]}
    return token_ids | fields_of(model) | tokenizer.generation.token_ids | dtype
