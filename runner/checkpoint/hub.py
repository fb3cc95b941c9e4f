"""The architecture and the weight files of `model.pretrained`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from runner.config.model import ModelConfig
from runner.data.tokenizers.repository import (
    MODEL_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    Repository,
    open_repository,
    read_json,
)
from runner.errors import InputError
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import model_from


@contextlib.contextmanager
def open_pretrained(source: str) -> Iterator[Repository]:
    """The files of `model.pretrained=source`. Errors raised in the block get that as a prefix."""
    try:
        yield open_repository(source)
    except InputError as error:
        raise InputError(f"model.pretrained={source}: {error}") from error


def pretrained_model(repository: Repository) -> ModelConfig:
    """The model's architecture. Only its config is downloaded."""
    if (file := repository.find(MODEL_CONFIG, expected=True)) is None:
        raise InputError(
            f"it has no {MODEL_CONFIG}; name a folder that transformers or task=export wrote, or "
            "use checkpoint.load for a run or a checkpoint"
        )
    try:
        return model_from(read_json(file))
    except MismatchError as error:
        raise InputError(f"in its {MODEL_CONFIG}, {error}") from error


def fetch_weights(source: str) -> list[Path]:
    """The safetensors files of `source`, downloaded if they aren't on this machine yet."""
    with open_pretrained(source) as repository:
        is_sharded = repository.on_disk(WEIGHTS_INDEX) and not repository.on_disk(WEIGHTS)
        if not is_sharded and (whole := repository.find(WEIGHTS, expected=True)):
            return [whole.absolute()]
        if (index := repository.find(WEIGHTS_INDEX, expected=True)) is None:
            raise InputError(
                f"it has no {WEIGHTS}. Pickled weights can run code, so they aren't read; "
                "`save_pretrained` of transformers converts them"
            )
        if not isinstance(weight_map := read_json(index).get("weight_map"), dict):
            raise InputError(f"{index} has no weight_map")
        return [_shard(repository, name) for name in sorted(set(map(str, weight_map.values())))]


def _shard(repository: Repository, name: str) -> Path:
    if Path(name).name != name or (file := repository.find(name, expected=True)) is None:
        raise InputError(f"it lacks {name}, which its {WEIGHTS_INDEX} lists")
    return file.absolute()
