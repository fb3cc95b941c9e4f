"""From a config.json to `transformers`' config object. Importing this module imports torch."""

import contextlib
import copy
import functools
import json
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from runner.config.model import ModelConfig
from runner.models.huggingface.architecture import MOST, TEXT_CONFIG, Fields, MismatchError, section

# Fields that name code or kernels to fetch, or that only describe the files.
DROPPED = re.compile(
    r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*|fusion_config"
    r"|_name_or_path|_commit_hash|transformers_version|(torch_)?dtype"
)
# The model runs in evaluation mode, which turns dropout off. These keep RWKV from rescaling its
# weights in that mode, and xLSTM from taking long sequences without gradients.
TRAINABLE_IN_EVAL_MODE = {"rescale_every": 0, "max_inference_chunksize": sys.maxsize}
KERNEL_LOADERS = ("transformers.integrations.hub_kernels.get_kernel_hub", "kernels.get_kernel")
POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def causal_fields(fields: Fields) -> Fields:
    """What is kept of a config.json: that of the model which `AutoModelForCausalLM` would build."""
    model_type = fields.get("model_type")
    if model_type not in list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        raise MismatchError(
            f"model_type is {json.dumps(model_type)}, which is no causal language model of "
            f"transformers {transformers.__version__}"
            + (". The code that auto_map names is never run" if "auto_map" in fields else "")
        )
    if fields.get("quantization_config"):
        raise MismatchError(
            "quantization_config is set, and quantized weights can't be trained. Use an "
            "unquantized copy, or have transformers dequantize the model and save that"
        )
    for part in (fields, section(fields, TEXT_CONFIG)):  # a config makes lists of this length
        if isinstance(layers := part.get("num_hidden_layers"), int) and layers > MOST:
            raise MismatchError(f"num_hidden_layers is {layers}, above the limit of {MOST:,}")
    kept = _without_dropped(fields)
    config = their_config(json.dumps(kept))
    text, model_class = config.get_text_config(), class_of(config)
    if model_class is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None) and text is not config:
        kept = _without_dropped(json.loads(text.to_json_string()))
    return kept | {"architectures": [model_class.__name__]}


def current_fields(model: ModelConfig) -> Fields:
    """`model.transformers`, with a vocabulary that has grown, or a head that the files untie."""
    assert model.transformers is not None
    fields: Fields = json.loads(model.transformers)
    config = their_config(model.transformers)
    if (size := size_in(config, "vocab_size")) not in (None, model.vocab_size):
        text = config.get_text_config().to_dict()  # Gemma 4 has a second table, with its own field
        grown = (name for name in text if "vocab_size" in name and text[name] == size)
        (fields.get(TEXT_CONFIG) or fields).update(dict.fromkeys(grown, model.vocab_size))
    if model.tied != is_tied(config):
        fields["tie_word_embeddings"] = model.tied
    return fields


def is_tied(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))


def their_config(config_json: str) -> PreTrainedConfig:
    return copy.deepcopy(_parsed(config_json))


def class_of(config: PreTrainedConfig) -> Any:
    with without_hub_kernels():  # around the import of its module
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """GPT-Neo and RWKV would download kernels and run them, and do without if that fails."""
    refusal = mock.Mock(side_effect=FileNotFoundError("Lockstep runs no downloaded code"))
    with contextlib.ExitStack() as stack:
        for loader in KERNEL_LOADERS:
            with contextlib.suppress(ImportError, AttributeError):  # without the `kernels` package
                stack.enter_context(mock.patch(loader, refusal))
        yield


def size_in(config: PreTrainedConfig, name: str) -> int | None:
    """A size of the text model, or None if it has no such size, or one for each layer."""
    try:
        value = getattr(config.get_text_config(), name, None)
    except RuntimeError:  # which a field of `per_layer_config` raises
        return None
    return value if isinstance(value, int) and value > 0 else None


def position_limit(config: PreTrainedConfig) -> int | None:
    """None for a model that takes any length, such as a recurrent one."""
    return next(filter(None, (size_in(config, name) for name in POSITION_LIMITS)), None)


def rope_changes_after(config: PreTrainedConfig) -> float:
    """The length beyond which LongRoPE takes other frequencies, for all rows of a batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    each = [rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))]
    long = (own for own in each if own.get("rope_type") == "longrope")
    return min((own["original_max_position_embeddings"] for own in long), default=math.inf)


def rows_matter_after(config: PreTrainedConfig) -> float:
    """The length beyond which a token's place in its row counts, and not only its position.

    Llama 4 then sharpens attention, and Doge drops keys.
    """
    is_tuned = bool(getattr(config.get_text_config(), "attn_temperature_tuning", False))
    sizes = (size_in(config, name) for name in ("keep_window_size", *["floor_scale"] * is_tuned))
    return min((size - 1 for size in sizes if size), default=math.inf)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@functools.lru_cache(maxsize=4)
def _parsed(config_json: str) -> PreTrainedConfig:
    """A checkpoint's copy may come from anyone, so its fields are dropped again."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            fields = _without_dropped(json.loads(config_json))
            Path(folder, "config.json").write_text(json.dumps(fields))
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the library raises many kinds
        raise MismatchError(f"transformers can't read the fields ({one_line(error)})") from error
    config.name_or_path = ""
    for name, value in TRAINABLE_IN_EVAL_MODE.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config


def _without_dropped(fields: Fields) -> Fields:
    return {
        name: _without_dropped(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if not DROPPED.fullmatch(name)
    }
