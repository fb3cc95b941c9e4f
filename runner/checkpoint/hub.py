"""Finding the files of `model.pretrained`, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from runner.config.model import ModelConfig
from runner.errors import InputError
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import model_from

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def pretrained_model(source: str) -> ModelConfig:
    """The architecture of `source`. Only its config is fetched."""
    if (file := find_file(source, CONFIG)) is None:
        raise InputError(
            f"model.pretrained={source} has no {CONFIG}; name a folder that transformers or "
            "task=export wrote, or use checkpoint.load for a run or a checkpoint"
        )
    try:
        return model_from(_read_object(file))
    except MismatchError as error:
        raise InputError(f"model.pretrained={source}: in its {CONFIG}, {error}") from error


def fetch_weights(source: str) -> list[Path]:
    """The safetensors files of `source`, downloaded if they aren't on this machine yet."""
    if (whole := find_file(source, WEIGHTS)) is not None:
        return [whole.absolute()]
    if (index := find_file(source, INDEX)) is None:
        raise InputError(
            f"model.pretrained={source} has no {WEIGHTS}. Pickled weights can run code, so they "
            "aren't read; `save_pretrained` of transformers converts them"
        )
    if not isinstance(places := _read_object(index).get("weight_map"), dict):
        raise InputError(f"model.pretrained={source}: {index} has no weight_map")
    files = []
    for name in sorted(set(map(str, places.values()))):
        if Path(name).name != name or (file := find_file(source, name)) is None:
            raise InputError(f"model.pretrained={source} lacks {name}, which its {INDEX} lists")
        files.append(file.absolute())
    return files


def find_file(source: str, name: str) -> Path | None:
    """The file `name` of `source`, or None if it has none."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if source.startswith((".", "/", "~")) or source.count("/") > 1 or folder.exists():
        raise InputError(f"model.pretrained={source}: there is no such folder")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        # A copy on disk comes first: compute nodes often have no network, and would wait for it.
        if (cached := try_to_load_from_cache(source, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(source, name))
    except Exception as error:  # those of the hub's HTTP client too, which differs by version
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise InputError(
            f"model.pretrained={source} is not a folder, and the Hugging Face hub gave no {name} "
            f"for it ({type(error).__name__}). Check the name and the network; a gated model "
            "needs `hf auth login`"
        ) from error


def _read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} can't be read as a JSON object: {error}") from error
