"""`export.format=peft`: an adapter with which `peft` computes what the trained model does."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config import keys
from runner.config.model import SCALING_KEYS
from runner.config.schema import Config
from runner.config.sharing import PublicView
from runner.errors import InputError
from runner.files import write_atomically
from runner.job.prepare import Job
from runner.lora.peft_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FINGERPRINT
from runner.lora.sources import Base, base_token_rows, read_adapters
from runner.models.huggingface.rotary import write_scaling

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)


def write_adapter(job: Job, folder: Path, rounded: "Callable[[str, Tensor], Tensor]") -> None:
    """`rounded` gives a named tensor the dtype of the export."""
    from runner.assembly import whole_tensors
    from runner.distributed.mesh import Group
    from runner.lora.peft_tensors import (
        adapted_modules,
        adapter_config,
        as_peft_has_them,
        token_rows_for_peft,
    )
    from runner.weights.exporting import write_file

    assert job.source is not None and job.base is not None
    config, model, base = job.config, job.config.model, job.base
    if problem := _beyond_an_adapter(config, base):
        raise InputError(f"export.format=peft can't record that {problem}; use export.format=hf")
    metadata = {BASE_FINGERPRINT: base.fingerprint(config)}
    trained, _ = read_adapters(job.source, config, Group())
    rows = token_rows_for_peft(model, trained, base_token_rows(base.source, config, Group()))
    tensors = {name: rounded(name, t) for name, t in (*as_peft_has_them(model, trained), *rows)}
    write_file(tensors, folder / ADAPTER_WEIGHTS, metadata)
    job.tokenizer.save(folder)
    linears = adapted_modules(whole_tensors(keys.replace(config, {"model.lora.targets": ["*"]})))
    fields = adapter_config(model, adapted_modules(trained), linears, _public_base(job))
    write_atomically(folder / ADAPTER_CONFIG, json.dumps(fields, indent=2) + "\n")
    if base.record.pretrained is None:
        log.info(
            "the adapter names no base, as transformers can't load %s; export that with "
            "export.format=hf, and give the result to PeftModel.from_pretrained",
            base.record,
        )


def _public_base(job: Job) -> str | None:
    """The adapter names no base whose place came from the environment."""
    assert job.base is not None
    saved = job.origin.peek().manifest.config if job.origin else {}
    views = PublicView(keys.values(job.config)), PublicView(saved)
    naming = ("model.pretrained", "model.lora.base")
    is_private = any(view.is_from_environment(key) for view in views for key in naming)
    return None if is_private else job.base.record.pretrained


def _beyond_an_adapter(config: Config, base: Base) -> str | None:
    """How the model differs from its base in a way that PEFT's files have no place for."""
    model = config.model
    if base.record.adapter:
        return f"{base.record.adapter.path} is merged into the base"
    if model.lora.token_ids and model.encoder_decoder:
        return "T5's rows of model.lora.tokens were trained"
    own = {key: value for key, value in base.architecture(config).items() if key in SCALING_KEYS}
    scaling, in_base = (write_scaling(c.model.rope) for c in (config, keys.replace(config, own)))
    if scaling != in_base:
        return f"the model has the RoPE scaling {json.dumps(scaling)}, unlike {base.record}"
    return None
