"""Reading a user's YAML files as people save them, and naming what Hydra reports obscurely."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins

from runner.errors import InputError

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).parent.parent / "conf"
PACKAGE = re.compile(r"^\ufeff?[ \t]*#[ \t]*@package[ \t]+(\S+)", re.MULTILINE)


@contextlib.contextmanager
def finding_package_lines() -> Iterator[None]:
    """Hydra overlooks `# @package` after a comment, `---` or a byte-order mark. Here it doesn't."""
    Plugins.instance()  # which registers the sources
    source: Any = SourcesRegistry.instance().resolve("file")
    load_config = source.load_config

    def load(self: Any, config_path: str) -> Any:
        result = load_config(self, config_path)
        file = Path(self.path, self._normalize_file_name(config_path))
        if line := PACKAGE.search(file.read_text(encoding="utf-8")):
            result.header["package"] = line[1]
        return result

    source.load_config = load
    try:
        yield
    finally:
        source.load_config = load_config


def check_config_dir(folder: Path, overrides: Sequence[str]) -> None:
    """Check the files of `--config-dir` that the `overrides` pick."""
    picks = (override.lstrip("+").partition("=") for override in overrides)
    picked = {(key, name.strip("[]'\" ")) for key, _, value in picks for name in value.split(",")}
    for ours in sorted(BUILT_IN.rglob("*.yaml")):
        theirs = folder / ours.relative_to(BUILT_IN)
        if theirs.is_file() and theirs.read_bytes() != ours.read_bytes():
            clash = (
                f"{theirs} has the name of a built-in config, which Hydra takes in its place; "
                f"rename it, say to my_{theirs.name}"
            )
            if (ours.parent.name, ours.stem) in picked:
                raise InputError(clash)
            log.warning("%s", clash)
    files = [
        (folder / group / f"{name.removesuffix('.yaml')}.yaml", group)
        for group, name in sorted(picked)
        if (folder / group).is_dir()
    ]
    if problems := [problem for path, group in files for problem in _problems(path, group)]:
        raise InputError.listing(problems)


def _problems(path: Path, group: str) -> Iterator[str]:
    if not path.is_file():
        return
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        yield f"{path}, line {number} is not UTF-8; save the file as UTF-8"
        return
    has_keys = re.search(r"^[^#\n]*:", text, re.MULTILINE)
    if group == "exp" and not has_keys and not PACKAGE.search(text):
        yield f"{path} has no keys; an experiment file has `# @package _global_`, and then its keys"
