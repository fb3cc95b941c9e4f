"""Checking a user's YAML files for the mistakes that Hydra passes over or reports obscurely."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.errors import InputError

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).parent.parent / "conf"
BYTE_ORDER_MARK = "\ufeff"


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
    header = re.search(rf"^{BYTE_ORDER_MARK}?[ \t]*#[ \t]*@package[ \t]+(\S+)", text, re.MULTILINE)
    if header is None or header[1] == group.replace("/", "."):  # which is Hydra's default
        return
    ignored = f"so Hydra ignores its `# @package {header[1]}`"
    if text.startswith(BYTE_ORDER_MARK):
        yield f"{path} begins with a byte-order mark, {ignored}; save it as UTF-8 without one"
        return
    for number, line in enumerate(text[: header.start()].splitlines(), 1):
        if not re.fullmatch(r"\s*(#\s*@.*)?", line):
            yield f"{path}, line {number}: {line!r} comes first, {ignored}; move that to the top"
            return
