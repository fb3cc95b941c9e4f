"""Reading a tokenizer's folder into two files.

They are a `tokenizer.json` that alone decides the ids, and the settings of a
`tokenizer_config.json`, in which each special token is a plain string. `Tokenizer.save` writes that
form, so our own folders are read as they are. Any other goes through `AutoTokenizer`.

Importing `transformers` is slow, so a child process does it (`auto_script.py`), and the result is
cached by the files' content. Under torchrun or srun, the first process fills that for the others.
"""

import codecs
import contextlib
import hashlib
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from runner.errors import InputError
from runner.files import cache_folder, write_atomically
from runner.tokenizers import auto_script
from runner.tokenizers.repository import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    Repository,
    read_json,
)

log = logging.getLogger(__name__)

SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
NAMED_CHAT_TEMPLATES = "additional_chat_templates"  # a folder
# What adds to a tokenizer.json and its tokenizer_config.json. `Tokenizer.save` writes none of them.
SUPPLEMENTS = (SPECIAL_TOKENS_MAP, "added_tokens.json", CHAT_TEMPLATE)
# What `AutoTokenizer` converts if there is no tokenizer.json. The first may need `MERGES`.
OTHER_VOCABULARIES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "tekken.json")
MERGES = "merges.txt"

EXTRA_TOKENS = "additional_special_tokens"
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
PLAIN_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is
OUR_SECTION = "lockstep"  # of the settings that `Tokenizer.save` writes
# Settings that are merged into tokenizer.json, or that describe where the files came from.
DROPPED_SETTINGS = {
    "added_tokens_decoder",
    "auto_map",
    "backend",
    "is_local",
    "local_files_only",
    "model_specific_special_tokens",
    "name_or_path",
    "processor_class",
    "tokenizer_class",
    OUR_SECTION,
}
LOCK_SECONDS = 60  # after which a process stops waiting for another, and reads the files itself

Settings = dict[str, Any]
Resaved = tuple[str, Settings]  # the text of tokenizer.json, and tokenizer_config.json


class TokenizerFiles(NamedTuple):
    definition: str  # the text of tokenizer.json
    settings: Settings
    ours: Settings  # the format and the kind, if `Tokenizer.save` wrote the files


class UnreadableTokenizerError(InputError):
    """It needs its own code, or can't be converted here. `data.tokenizer` may stand in for it."""


class _OwnCodeError(InputError):
    """`AutoTokenizer` would read the files only with `trust_remote_code`."""


def fetch_tokenizer(repository: Repository) -> Path | None:
    """Download a tokenizer's files. Returns the one with its vocabulary, if there is one."""
    is_cached = all(map(repository.is_settled, (TOKENIZER_JSON, CHAT_TEMPLATE)))
    for file in (TOKENIZER_CONFIG, MODEL_CONFIG, *SUPPLEMENTS):
        repository.find(file)
    if repository.on_disk(CHAT_TEMPLATE) and not is_cached:
        repository.fetch_folder(NAMED_CHAT_TEMPLATES)
    if found := repository.find(TOKENIZER_JSON):
        return found
    others = [path for file in (*OTHER_VOCABULARIES, MERGES) if (path := repository.find(file))]
    return others[0] if others else None


def read_tokenizer_files(repository: Repository, file: Path | None = None) -> TokenizerFiles:
    """The tokenizer of `repository`.

    A `file` takes the place of its tokenizer.json, and of a class that only its own code defines.
    """
    is_named = file is not None
    if file is None and fetch_tokenizer(repository) is None:
        raise InputError(
            f"it has no {TOKENIZER_JSON}; `save_pretrained` of a transformers tokenizer writes one"
        )
    if file := file or repository.on_disk(TOKENIZER_JSON):
        definition, backend = _parse(file)
        settings = read_json(repository.on_disk(TOKENIZER_CONFIG))
        if _is_as_we_saved_it(repository, backend, settings):
            return _files(definition, settings)
        try:
            return read_foreign_files(repository, file)
        except _OwnCodeError as error:
            if is_named:
                return read_foreign_files(repository, file, as_plain_class=True)
            raise UnreadableTokenizerError(
                f"{error}. Set data.tokenizer to one with the same ids; data.tokenizer={file} "
                "takes that file as it is"
            ) from error
    try:
        return read_foreign_files(repository, None)
    except InputError as error:
        raise UnreadableTokenizerError(
            f"it has its tokenizer only in an older format: {error}\n"
            "Set data.tokenizer to one with the same ids"
        ) from error


def read_saved_files(folder: Path) -> TokenizerFiles:
    """What `Tokenizer.save` wrote. Its ids stay those that a model was trained on."""
    return _files(_parse(folder / TOKENIZER_JSON)[0], read_json(folder / TOKENIZER_CONFIG))


def read_foreign_files(
    repository: Repository, tokenizer_json: Path | None, *, as_plain_class: bool = False
) -> TokenizerFiles:
    """The tokenizer that `AutoTokenizer` reads, with an end token even if that has none."""
    contents = dict(_contents(repository, tokenizer_json))
    if as_plain_class:
        plain = json.loads(contents[TOKENIZER_CONFIG]) | {"tokenizer_class": PLAIN_CLASS}
        contents[TOKENIZER_CONFIG] = json.dumps(plain).encode()
    definition, settings = _read_with_transformers(contents, repository.hub_id)
    if isinstance(settings.get("extra_special_tokens"), list):  # version 4 knows the other name
        settings[EXTRA_TOKENS] = settings.pop("extra_special_tokens")
    if not settings.get("eos_token"):
        backend = tokenizers.Tokenizer.from_str(definition)
        found = _end_token_from_elsewhere(repository, backend, settings)
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([token for token in found.values() if token not in added])
        definition, settings = backend.to_str(), settings | found
    if not settings.get("chat_template"):
        processors = read_json(repository.find_if_reachable(PROCESSOR_CHAT_TEMPLATE))
        settings |= {key: processors[key] for key in processors.keys() & {"chat_template"}}
    return _files(definition, settings)


def _parse(file: Path) -> tuple[str, Any]:
    try:
        definition = file.read_text("utf-8-sig")
        return definition, tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a tokenizer: {error}") from error


def _files(definition: str, settings: Settings) -> TokenizerFiles:
    if not isinstance(ours := settings.get(OUR_SECTION, {}), dict):
        raise InputError(f"the section {OUR_SECTION} is malformed in its {TOKENIZER_CONFIG}")
    kept = {
        key: value
        for key, value in settings.items()
        if key not in DROPPED_SETTINGS and not key.endswith("_file")
    }
    return TokenizerFiles(definition, kept, ours)


def _is_as_we_saved_it(repository: Repository, backend: Any, settings: Settings) -> bool:
    """`save_pretrained` and a user's edits keep our section, but may add what needs merging."""
    named = [value for key, value in settings.items() if key.endswith("_token") and value]
    return (
        OUR_SECTION in settings
        and settings.get("tokenizer_class") == PLAIN_CLASS
        and "added_tokens_decoder" not in settings
        and not any((repository.folder / n).exists() for n in (*SUPPLEMENTS, NAMED_CHAT_TEMPLATES))
        and isinstance(settings.get("eos_token"), str)
        and all(
            token is True or (isinstance(token, str) and backend.token_to_id(token) is not None)
            for token in (*named, *(settings.get(EXTRA_TOKENS) or ()))
        )
    )


def _contents(repository: Repository, tokenizer_json: Path | None) -> Iterator[tuple[str, bytes]]:
    """The files that `AutoTokenizer` reads, without the byte order mark that it would trip over."""
    names = [TOKENIZER_CONFIG, MODEL_CONFIG, *SUPPLEMENTS]
    names += [] if tokenizer_json else [*OTHER_VOCABULARIES, MERGES]
    paths = {name: repository.on_disk(name) for name in names} | {TOKENIZER_JSON: tokenizer_json}
    for template in (repository.folder / NAMED_CHAT_TEMPLATES).glob("*.jinja"):
        paths[f"{NAMED_CHAT_TEMPLATES}/{template.name}"] = template
    for name, path in paths.items():
        if path is None:
            continue
        if name == TOKENIZER_CONFIG:
            yield name, json.dumps(_with_tagged_tokens(read_json(path))).encode()
            continue
        if name.endswith(".json") and name != TOKENIZER_JSON:
            read_json(path)  # whose error names the file
        try:
            yield name, path.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            raise InputError(f"{path} can't be read: {error.strerror}") from error


def _with_tagged_tokens(settings: Settings) -> Settings:
    """A token that was copied from special_tokens_map.json lacks the tag that it needs here."""
    return settings | {
        key: {"__type": "AddedToken"} | token
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, dict) and "content" in token
    }


def _end_token_from_elsewhere(repository: Repository, backend: Any, settings: Settings) -> Settings:
    """`transformers` can do without an end token, but training needs one between documents."""
    for file in (MODEL_CONFIG, SPECIAL_TOKENS_MAP, GENERATION_CONFIG):
        fields, found = read_json(repository.find(file)), {}
        for role in ("bos_token", "eos_token"):
            token = fields.get(role) or fields.get(f"{role}_id")
            token = token[0] if isinstance(token, list) and token else token
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, int):
                token = backend.id_to_token(token) if 0 <= token < 2**32 else None
            if token and isinstance(token, str) and not settings.get(role):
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


def _read_with_transformers(files: Mapping[str, bytes], hub_id: str) -> Resaved:
    """`files` are a folder's, by name. `AutoTokenizer` sees no others, and so none of its code."""
    from filelock import FileLock

    entry = cache_folder() / "tokenizers" / f"{_cache_key(files, hub_id)}.json"
    if cached := _cached(entry):
        return cached
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # a cache is only a saving
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=LOCK_SECONDS))
        if cached := _cached(entry):
            return cached
        resaved = _resave(files, hub_id)
        with contextlib.suppress(OSError):
            write_atomically(entry, json.dumps(resaved))
        return resaved


def _cache_key(files: Mapping[str, bytes], hub_id: str) -> str:
    contents = {**files, "": Path(auto_script.__file__).read_bytes()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    facts = hashes, hub_id, version("transformers"), version("tokenizers")
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _cached(entry: Path) -> Resaved | None:
    try:
        definition, settings = json.loads(entry.read_bytes())
    except (OSError, TypeError, ValueError):
        return None
    return definition, settings


def _resave(files: Mapping[str, bytes], hub_id: str) -> Resaved:
    with tempfile.TemporaryDirectory() as temporary:
        source, out = Path(temporary, "source"), Path(temporary, "out")
        for name, content in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)
        if failure := _run_script(source, out, hub_id):
            if "trust_remote_code" in failure:  # the library's advice is not ours
                raise _OwnCodeError("its tokenizer needs the folder's own code, which is never run")
            raise InputError(
                f"transformers can't read its tokenizer ({failure.replace(f'{source}/', '')}); is "
                f"something malformed in its {TOKENIZER_CONFIG} or a file beside it?"
            )
        return (out / TOKENIZER_JSON).read_text("utf-8"), read_json(out / TOKENIZER_CONFIG)


def _run_script(source: Path, out: Path, hub_id: str) -> str | None:
    """Returns what went wrong, if anything. A caller that has imported the library keeps it."""
    if sys.modules.get("transformers"):
        try:
            auto_script.resave(source, out, hub_id)
        except Exception as error:  # the library raises many kinds
            return auto_script.describe(error)
        return None
    command = [sys.executable, "-P", auto_script.__file__, str(source), str(out), hub_id]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode == 0:
        return None
    said = done.stderr.decode(errors="replace").splitlines()
    return said[-1] if said and done.returncode == 1 else f"it ended with status {done.returncode}"
