"""What a PEFT adapter's folder says about it, read without torch."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from runner.checkpoint.peft_names import PREFIX, our_modules
from runner.config.model import ModelConfig
from runner.config.section import Count, Positive
from runner.data.tokenizers.repository import MODEL_CONFIG, read_json
from runner.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# The values that Lockstep reproduces. The other initializations, such as PiSSA, change the base.
CHOICES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# These have no effect on a saved adapter, or only choose its modules, which its tensors' names
# tell too. Any other field must be off, so that an option newer than this code is refused.
IGNORED = frozenset({
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "fan_in_fan_out", "ensure_weight_tying", "eva_config", "qalora_group_size", "megatron_core",
    "auto_mapping", "inference_mode", "peft_version", "runtime_config",
})  # fmt: skip


class AdapterConfig(BaseModel):
    """The fields of adapter_config.json that matter, with PEFT's defaults."""

    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    lora_dropout: float = 0.0
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @property
    def alpha(self) -> float:
        """`model.lora.alpha`. Rank-stabilized LoRA divides by the square root of the rank."""
        return self.lora_alpha * math.sqrt(self.r) if self.use_rslora else self.lora_alpha

    @property
    def base(self) -> str | None:
        """As `model.pretrained` takes it."""
        name = self.base_model_name_or_path or None
        return f"{name}@{self.revision}" if name and self.revision else name


@dataclass(frozen=True)
class PeftFolder:
    path: str  # as `model.lora.adapter` has it

    def config(self) -> AdapterConfig:
        fields = read_json(self.file(ADAPTER_CONFIG))
        if unsupported := list(_unsupported(fields)):
            raise self.error(f"Lockstep can't reproduce its {' and '.join(unsupported)}")
        try:
            return AdapterConfig.model_validate(fields)
        except ValidationError as error:
            detail = error.errors()[0]
            raise self.error(f"its {detail['loc'][0]} is invalid: {detail['msg']}") from error

    def shapes(self) -> dict[str, list[int]]:
        try:
            file: Any = safe_open(self.file(ADAPTER_WEIGHTS), "numpy")
        except (SafetensorError, OSError) as error:
            raise self.error(f"its {ADAPTER_WEIGHTS} can't be read ({error})") from error
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def modules(self, model: ModelConfig) -> dict[str, list[str]]:
        """Each module that it adapts, with those of `model` that make it up."""
        pattern = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight")
        theirs = {
            name: match[1] if (match := pattern.fullmatch(name)) else name for name in self.shapes()
        }
        ours = our_modules(model, set(theirs.values()))
        if extra := [name for name, module in theirs.items() if module not in ours]:
            raise self.error(
                f"this model has no place for its {extra[0]} ({len(extra)} in all); only the "
                "linear layers of its blocks, apart from experts, can have adapters"
            )
        return ours

    def file(self, name: str) -> Path:
        if not (folder := Path(self.path).expanduser()).is_dir():
            raise self.error("there is no such folder; `hf download` fetches one from the hub")
        if not (folder / name).is_file():
            raise self.error(f"it has no {name}, which PEFT's `save_pretrained` writes")
        return folder / name

    def error(self, problem: str) -> InputError:
        return InputError(f"model.lora.adapter={self.path}: {problem}")


def is_peft_folder(path: str) -> bool:
    folder = Path(path).expanduser()
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / MODEL_CONFIG).exists()


def _unsupported(fields: Mapping[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        is_known = name in IGNORED or name in AdapterConfig.model_fields
        if value not in CHOICES[name] if name in CHOICES else value and not is_known:
            yield f"{name}={json.dumps(value)}"
