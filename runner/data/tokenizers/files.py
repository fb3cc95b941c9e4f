"""Finding a tokenizer's files, in a folder or on the Hugging Face hub, and its special tokens."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from runner.errors import InputError

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
ROLES = ("eos_token", "bos_token", "pad_token", "unk_token")
KEPT_SETTINGS = ("chat_template", "split_special_tokens")
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def read_tokenizer_files(source: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The definition's text, the settings that matter, and what `Tokenizer.save` noted."""
    if (file := _find(source, DEFINITION, required=True)) is None:
        raise InputError(
            f"it has no {DEFINITION}; `save_pretrained` of a transformers tokenizer writes one"
        )
    try:
        definition = file.read_text("utf-8-sig")
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer: {error}") from error
    saved = _read_json(source, SETTINGS)
    names = _special_tokens(saved, backend)
    for other in ("config.json", "special_tokens_map.json"):
        if "eos_token" not in names:
            names = _special_tokens(_read_json(source, other), backend) | names
    if "eos_token" not in names:
        usual = [name for name in USUAL_END_TOKENS if backend.token_to_id(name) is not None]
        if not usual:
            raise InputError(f"it has no token to end a document; set eos_token in its {SETTINGS}")
        names["eos_token"] = usual[0]
    kept = {key: saved[key] for key in KEPT_SETTINGS if key in saved}
    return definition, names | kept, saved.get("lockstep", {})


def _special_tokens(settings: dict[str, Any], backend: Any) -> dict[str, str]:
    """Files give a special token as its name, as {"content": name}, or by one id or several."""
    names = {}
    for role in ROLES:
        token = settings.get(role) or settings.get(f"{role}_id")
        if isinstance(token, dict):
            token = token.get("content")
        elif isinstance(token, list) and token:
            token = token[0]
        if isinstance(token, int) and token >= 0:
            token = backend.id_to_token(token)
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            names[role] = token
    return names


def _read_json(source: str, name: str) -> dict[str, Any]:
    if (file := _find(source, name)) is None:
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} can't be read as a JSON object: {error}") from error


def _find(source: str, name: str, *, required: bool = False) -> Path | None:
    path = Path(source).expanduser()
    if path.is_file():  # the definition itself, under any name
        return path if name == DEFINITION else _find(str(path.parent), name)
    if path.is_dir():
        return path / name if (path / name).is_file() else None
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError("there is no such folder")
    import huggingface_hub

    try:
        # A copy on disk comes first: compute nodes often have no network, and would wait for it.
        if (cached := huggingface_hub.try_to_load_from_cache(source, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # those of the hub's HTTP client too, which differs by version
        if not required:
            return None
        raise InputError(
            f"it is not byte, char or a folder, and the Hugging Face hub gave no {name} for it "
            f"({type(error).__name__}). Check the name and the network; "
            "a gated model needs `hf auth login`"
        ) from error
