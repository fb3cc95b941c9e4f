"""The architecture and the weight files of `model.pretrained`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from runner.config.model import ModelConfig
from runner.errors import InputError
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import model_from
from runner.tokenizers.repository import (
    MODEL_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    HubRepository,
    Repository,
    open_repository,
    read_json,
)
from runner.weights.tied_head import has_own_head, stores_both


@contextlib.contextmanager
def open_pretrained(source: str) -> Iterator[Repository]:
    """The files of `model.pretrained=source`. Errors raised in the block get that as a prefix."""
    try:
        yield open_repository(source)
    except InputError as error:
        raise InputError(f"model.pretrained={source}: {error}") from error


def pretrained_model(repository: Repository, *, may_fetch_weights: bool = False) -> ModelConfig:
    """The model's architecture, and what its config says about its training.

    Its weights may show that its head isn't tied after all. They are consulted if they are on this
    machine, or if they may be fetched and have a head.
    """
    if (file := repository.find(MODEL_CONFIG, expected=True)) is None:
        raise InputError(
            f"it has no {MODEL_CONFIG}; name a folder that transformers or task=export wrote, or "
            "use checkpoint.load for a run or a checkpoint"
        )
    try:
        model = model_from(read_json(file))
    except MismatchError as error:
        raise InputError(f"in its {MODEL_CONFIG}, {error}") from error
    # T5's tied head also scales its input, so there a head of its own is refused on loading.
    if model.tied and not model.encoder_decoder:
        files = _weights_at_hand(repository)
        if not files and may_fetch_weights and isinstance(repository, HubRepository):
            files = (
                _weight_files(repository) if stores_both(repository.tensor_names(), model) else []
            )
        return model.model_copy(update={"tied": not has_own_head(files, model)})
    return model


def fetch_weights(source: str) -> list[Path]:
    """The safetensors files of `source`, downloaded if they aren't on this machine yet."""
    with open_pretrained(source) as repository:
        return _weight_files(repository)


def _weights_at_hand(repository: Repository) -> list[Path]:
    """The safetensors files, if none of them needs a download."""
    try:
        return _weight_files(Repository(repository.name, repository.folder))
    except InputError:
        return []


def _weight_files(repository: Repository) -> list[Path]:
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
