"""Merging the files of a Hugging Face tokenizer into two, with `AutoTokenizer`'s precedence.

The result is a `tokenizer.json` that alone decides the ids, and the settings of a
`tokenizer_config.json`, in which each special token is a plain string.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from runner.data.tokenizers.classes import apply_tokenizer_class
from runner.data.tokenizers.repository import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    Repository,
    read_json,
)
from runner.errors import InputError

log = logging.getLogger(__name__)

SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
NAMED_CHAT_TEMPLATES = "additional_chat_templates"  # a folder
OPTIONAL_FILES = (
    TOKENIZER_CONFIG,
    MODEL_CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    PROCESSOR_CHAT_TEMPLATE,
)

# In the order in which `transformers` gives ids to those that the vocabulary lacks.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
EXTRA_TOKENS = "additional_special_tokens"
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
OUR_SECTION = "lockstep"  # of the settings that `Tokenizer.save` writes
# Settings that are merged into tokenizer.json, or that describe where the files came from.
DROPPED_SETTINGS = {
    "added_tokens_decoder",
    "auto_map",
    "backend",
    "is_local",
    "local_files_only",
    "name_or_path",
    "processor_class",
    "tokenizer_class",
    OUR_SECTION,
}

Settings = dict[str, Any]


class TokenizerFiles(NamedTuple):
    definition: str  # the text of tokenizer.json
    settings: Settings
    ours: Settings  # the format and the kind, if `Tokenizer.save` wrote the files


def fetch_tokenizer(repository: Repository) -> Path | None:
    """The path of tokenizer.json, if there is one. It is downloaded after the other files."""
    if path := repository.on_disk(TOKENIZER_JSON):
        return path
    for file in OPTIONAL_FILES:
        repository.find(file)
    if repository.on_disk(CHAT_TEMPLATE):
        repository.find_all(NAMED_CHAT_TEMPLATES)
    return repository.find(TOKENIZER_JSON, expected=bool(repository.on_disk(TOKENIZER_CONFIG)))


def read_tokenizer_files(repository: Repository, file: Path | None = None) -> TokenizerFiles:
    """The tokenizer of `repository`. A `file` takes the place of its tokenizer.json."""
    if (file := file or fetch_tokenizer(repository)) is None:
        raise InputError(
            f"it has no {TOKENIZER_JSON}; `save_pretrained` of a transformers tokenizer writes one"
        )
    try:
        definition = file.read_text("utf-8-sig")
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer: {error}") from error
    before = backend.to_str()
    try:
        settings = _merge(repository, backend)
        ours = dict(settings.get(OUR_SECTION, {}))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(
            f"a token or a chat template is malformed in its {TOKENIZER_CONFIG} or a file beside "
            f"it ({error!r})"
        ) from error
    after = backend.to_str()
    kept = {
        key: value
        for key, value in settings.items()
        if key not in DROPPED_SETTINGS and not key.endswith("_file")
    }
    return TokenizerFiles(definition if after == before else after, kept, ours)


def _merge(repository: Repository, backend: Any) -> Settings:
    """Apply to `backend` whatever the other files say about ids, and return their settings."""
    settings = read_json(repository.find(TOKENIZER_CONFIG))
    model_config = read_json(repository.find(MODEL_CONFIG))
    if "added_tokens_decoder" not in settings:  # which replaces both of the older files
        settings |= read_json(repository.find(SPECIAL_TOKENS_MAP))
    if isinstance(settings.get("extra_special_tokens"), list):  # version 4 knows the other name
        extra = settings.pop("extra_special_tokens")
        settings[EXTRA_TOKENS] = extra or settings.get(EXTRA_TOKENS) or []
    settings = apply_tokenizer_class(backend, settings, model_config)
    if not settings.get("eos_token"):
        settings |= _end_token_from_elsewhere(repository, backend, settings)
    _add_numbered_tokens(backend, _numbered_tokens(repository, backend, settings))
    _add_special_tokens(backend, settings)
    if templates := _chat_templates(repository, settings):
        settings["chat_template"] = templates
    _warn_of_unused_flags(repository, backend, settings)
    return {key: _as_strings(key, value) for key, value in settings.items()}


def _end_token_from_elsewhere(repository: Repository, backend: Any, settings: Settings) -> Settings:
    """`transformers` can do without an end token, but training needs one between documents."""
    for file in (MODEL_CONFIG, SPECIAL_TOKENS_MAP, GENERATION_CONFIG):
        fields, found = read_json(repository.find(file)), {}
        for role in ("bos_token", "eos_token"):
            token = fields.get(role) or fields.get(f"{role}_id")
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int):
                token = backend.id_to_token(token) if token >= 0 else None
            if token and not settings.get(role):
                found[role] = token
        if "eos_token" in found:
            return found
    usual = [name for name in USUAL_END_TOKENS if backend.token_to_id(name) is not None]
    if len(usual) != 1:
        raise InputError(
            f"none of its files names a token to end a document; set eos_token in its "
            f"{TOKENIZER_CONFIG}" + (f" to {' or '.join(usual)}" if usual else "")
        )
    log.warning(
        "no file of %s names an end token, so documents end with %s, the only usual one in its "
        "vocabulary; set eos_token in its %s to choose",
        repository.name,
        usual[0],
        TOKENIZER_CONFIG,
    )
    return {"eos_token": usual[0]}


def _numbered_tokens(repository: Repository, backend: Any, settings: Settings) -> dict[int, Any]:
    """The added tokens that files other than tokenizer.json list, by id."""
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"]
        return {int(number): _added_token(token) for number, token in listed.items()}
    special = set(map(_content, _special_tokens(settings)))
    known = backend.get_added_tokens_decoder()
    return {
        number: AddedToken(name, special=name in special, normalized=name not in special)
        for name, number in read_json(repository.find(ADDED_TOKENS)).items()
        if number not in known
    }


def _add_numbered_tokens(backend: Any, tokens: Mapping[int, Any]) -> None:
    known = set(map(repr, backend.get_added_tokens_decoder().values()))
    new = {number: tokens[number] for number in sorted(tokens) if repr(tokens[number]) not in known}
    backend.add_tokens(list(new.values()))
    for number, token in new.items():
        if (given := backend.token_to_id(token.content)) != number:
            log.warning(
                "the added token %s is listed with id %d, but gets id %s, as in transformers",
                token.content,
                number,
                given,
            )


def _add_special_tokens(backend: Any, settings: Settings) -> None:
    """Each special token becomes an added token, which is never split or merged with its text."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in _special_tokens(settings):
        # The ids of a tokenizer that Lockstep saved must stay those that a model was trained on.
        frozen = OUR_SECTION in settings and backend.token_to_id(_content(token)) is not None
        if _content(token) not in known and not frozen:
            known.add(_content(token))
            backend.add_special_tokens([_added_token(token) if isinstance(token, dict) else token])


def _special_tokens(settings: Settings) -> Iterator[Any]:
    """Each is a string, or an object with its `content` and flags."""
    others = [key for key in settings if key.endswith("_token") and key not in ROLES]
    named = [settings.get(key) for key in (*ROLES, *others)]
    named += (settings.get("extra_special_tokens") or {}).values()
    for token in (*named, *(settings.get(EXTRA_TOKENS) or ())):
        if token and isinstance(token, str | dict):
            yield token


def _added_token(fields: Mapping[str, Any]) -> Any:
    return AddedToken(fields["content"], **{f: fields[f] for f in ADDED_TOKEN_FLAGS if f in fields})


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _as_strings(key: str, value: Any) -> Any:
    """A setting with its tokens' flags left out, as tokenizer.json now has those."""
    if key == EXTRA_TOKENS and value:
        return list(map(_content, value))
    if key in ROLES and not isinstance(_content(value), str | None):
        raise TypeError(f"{key} is {json.dumps(value)}")
    return _content(value) if key.endswith("_token") else value


def _chat_templates(repository: Repository, settings: Settings) -> object:
    """One template, or a list of named ones, as tokenizer_config.json holds them."""
    default = repository.find(CHAT_TEMPLATE)
    files = {"default": default} if default else {}
    named = (repository.folder / NAMED_CHAT_TEMPLATES).glob("*.jinja")
    files |= {path.stem: path for path in sorted(named)}
    texts = {name: path.read_text("utf-8") for name, path in files.items()}
    if list(texts) == ["default"]:
        return texts["default"]
    return (
        [{"name": name, "template": text} for name, text in texts.items()]
        or settings.get("chat_template")
        or read_json(repository.find(PROCESSOR_CHAT_TEMPLATE)).get("chat_template")
    )


def _warn_of_unused_flags(repository: Repository, backend: Any, settings: Settings) -> None:
    """Beside a tokenizer.json, `transformers` 5 ignores add_bos_token and add_eos_token."""
    for role in ("bos_token", "eos_token"):
        if not isinstance(wanted := settings.get(flag := f"add_{role}"), bool):
            continue
        added = backend.encode("").tokens  # by the post-processor, around an empty text
        shared = _content(settings.get("bos_token")) == _content(settings["eos_token"])
        if wanted != (_content(settings.get(role)) in added) and (wanted or not shared):
            log.warning(
                "%s has %s=%s, but the post_processor of its %s says otherwise, and decides, as "
                "in transformers",
                repository.name,
                flag,
                json.dumps(settings.pop(flag)),
                TOKENIZER_JSON,
            )
