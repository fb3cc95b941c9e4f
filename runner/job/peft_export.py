"""`export.format=peft`: an adapter with which `peft` computes what the trained model does."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from runner.checkpoint.hub import open_pretrained, pretrained_model
from runner.checkpoint.peft_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from runner.config import keys
from runner.config.schema import Config
from runner.errors import InputError
from runner.files import write_atomically
from runner.job.prepare import Job
from runner.job.sources.base import Base
from runner.job.sources.merged import read_adapters
from runner.models.huggingface.rotary import write_scaling

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)


def write_adapter(job: Job, folder: Path, rounded: "Callable[[str, Tensor], Tensor]") -> None:
    """`rounded` gives a named tensor the dtype of the export."""
    from runner.assembly import whole_tensors
    from runner.checkpoint.exporting import write_file
    from runner.checkpoint.peft_tensors import adapted_modules, adapter_config, as_peft_has_them
    from runner.parallel.lora import is_adapter
    from runner.parallel.mesh import Group

    assert job.source is not None and job.base is not None
    config, base = job.config, job.base.record
    _check_rope(config, job.base)
    job.base.fingerprint(config)  # to check the base that the adapter will name
    trained, _ = read_adapters(job.source, config, Group())
    factors = {name: rounded(name, tensor) for name, tensor in trained.items() if is_adapter(name)}
    write_file(dict(as_peft_has_them(config.model, factors)), folder / ADAPTER_WEIGHTS)
    job.tokenizer.save(folder)
    linears = adapted_modules(whole_tensors(keys.replace(config, {"model.lora.targets": ["*"]})))
    fields = adapter_config(config.model, adapted_modules(factors), linears, base.pretrained)
    write_atomically(folder / ADAPTER_CONFIG, json.dumps(fields, indent=2) + "\n")


def _check_rope(config: Config, base: Base) -> None:
    """A run may stretch its base's RoPE, but an adapter's files can't say so."""
    if base.record.pretrained is None:
        return
    with open_pretrained(base.record.pretrained) as repository:
        in_base = pretrained_model(repository).rope
    if (scaling := write_scaling(config.model.rope)) != write_scaling(in_base):
        raise InputError(
            f"export.format=peft: the model has the RoPE scaling {json.dumps(scaling)}, unlike its "
            f"base {base.record}, and an adapter can't record that; use export.format=hf"
        )
