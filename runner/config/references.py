"""A user's own code, named in config as `path/to/file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.errors import InputError

# A local sweep sets it to a JSON object that maps each of a user's files to its snapshot.
SNAPSHOTS_VARIABLE = "LOCKSTEP_CODE_SNAPSHOTS"


def load_reference(key: str, reference: str) -> Any:
    """The object that `reference` names."""
    for problem in reference_problems(key, reference):
        raise InputError(problem)
    source, _, name = reference.rpartition(":")
    try:
        if source.endswith(".py"):
            module = _import_file(Path(source).expanduser().resolve())
        else:
            module = importlib.import_module(source)
    except (ImportError, SyntaxError) as error:
        raise InputError(f"{key}={reference}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{key}={reference}: {source} defines no {name}")
    if not callable(found := getattr(module, name)):
        raise InputError(f"{key}={reference}: {name} should be a class or a function")
    return found


def reference_problems(key: str, reference: str | None, others: str = "") -> Iterator[str]:
    """The problems of `reference` that can be found without importing it."""
    if reference is None:
        return
    source = reference.rpartition(":")[0]
    if not is_reference(reference):
        yield f"{key}={reference}: it should be {others}file.py:name or module:name"
    elif source.endswith(".py") and not file_to_read(source).is_file():
        yield f"{key}={reference}: there is no file {source}"


def source_text(reference: str) -> str:
    """The text of the file or module that `reference` is in, or nothing if it has none."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return importlib.util.decode_source(file_to_read(source).read_bytes())
    try:
        return inspect.getsource(importlib.import_module(source))
    except (ImportError, OSError, TypeError):
        return ""


def file_to_read(source: str | Path) -> Path:
    """Where the code of the file `source` is read from: its snapshot, if there is one."""
    path = Path(os.path.expanduser(source)).resolve()  # noqa: PTH111
    return Path(json.loads(os.environ.get(SNAPSHOTS_VARIABLE, "{}")).get(str(path), path))


def is_reference(value: object) -> bool:
    """Whether a config value names code."""
    return isinstance(value, str) and re.fullmatch(r"(.+\.py|[\w.]+):\w+", value, re.S) is not None


def references_in(value: Any) -> list[str]:
    """The code that a config value names: the value itself, or the items of a list."""
    return [item for item in (value if isinstance(value, list) else [value]) if is_reference(item)]


def _import_file(path: Path) -> ModuleType:
    # A name of our own, so that a user's `model.py` or `data.py` can't displace another module.
    code = file_to_read(path).read_bytes()
    name = f"lockstep_user_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
