"""What `transformers.AutoTokenizer` makes of a tokenizer's files.

Importing `transformers` is slow, so a child process does it, and the result is cached by the files'
content. Under torchrun or srun, the first process to get here fills the cache for the others.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from runner.cache_folder import cache_folder
from runner.errors import InputError
from runner.files import write_atomically
from runner.tokenizers import auto_script
from runner.tokenizers.repository import TOKENIZER_CONFIG, TOKENIZER_JSON, read_json

LOCK_SECONDS = 60  # after which a process stops waiting for another, and reads the files itself

Resaved = tuple[str, dict[str, Any]]  # the text of tokenizer.json, and tokenizer_config.json


class OwnCodeError(InputError):
    """`AutoTokenizer` would read the files only with `trust_remote_code`."""


def read_with_transformers(files: Mapping[str, bytes], hub_id: str) -> Resaved:
    """`files` are a folder's, by name. `AutoTokenizer` sees no others, and so none of its code."""
    from filelock import FileLock

    entry = cache_folder() / "tokenizers" / f"{_key(files, hub_id)}.json"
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


def _key(files: Mapping[str, bytes], hub_id: str) -> str:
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
                raise OwnCodeError("its tokenizer needs the folder's own code, which is never run")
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
