"""Mending a command line where Hydra's grammar would refuse or misread what the user meant."""

import logging
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from runner.config import keys
from runner.config.declarations import declarations
from runner.config.family import family_names
from runner.config.schema import Config
from runner.config.section import CODE, LITERAL, PROMPT
from runner.errors import InputError

log = logging.getLogger(__name__)

CONFIG_DIR = "config_dir"  # the key that carries `--config-dir` into the composed config
BUILT_IN = Path(__file__).parent.parent / "conf"
FLAGS_WITH_VALUE = (
    *("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"),
    *("--cfg", "-c", "--package", "-p", "--experimental-rerun"),
)
INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def rewrite_arguments(arguments: Sequence[str]) -> list[str]:
    """The arguments as Hydra needs them: overrides in one run, quoted where text is meant."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_value = before in FLAGS_WITH_VALUE or (
            before in ("--info", "-i") and argument in INFO_TOPICS
        )
        (flags if argument.startswith("-") or is_value else overrides).append(argument)
    sweep = "-m" in flags or "--multirun" in flags
    only_shows = any(flag == "-c" or flag.startswith("--cfg") for flag in flags)
    known = {*keys.values(Config()), *Config.model_fields}
    fixed = [_quote_text(override, sweep) for override in overrides]
    for broken in (override for override in fixed if not _parses(override)):
        if "=" not in broken:
            raise InputError(f"{broken!r} is not of the form key=value; --help lists the keys")
        quoted = [item if _parses(item) else _quoted(item) for item in fixed]
        raise InputError(
            f"Hydra can't parse {broken}. If its value is text, quote it for Hydra too:\n"
            f"  python -m runner {shlex.join([*flags, *quoted])}"
        )
    admitted = [_admit(override, known, only_shows) for override in fixed]
    if (folder := _config_dir(flags)) is not None:
        _check_names(folder, admitted)
        admitted.append(f"++{CONFIG_DIR}={_as_text(str(folder.absolute()))}")
    return [*admitted, *flags]


def _config_dir(flags: Sequence[str]) -> Path | None:
    words = [word for flag in flags for word in (flag.split("=", 1) if flag[:1] == "-" else [flag])]
    folders = [value for flag, value in pairwise(words) if flag in ("--config-dir", "-cd")]
    return Path(folders[-1]) if folders else None


def _check_names(folder: Path, overrides: Sequence[str]) -> None:
    """Of two options with one name, Hydra takes the built-in one and says nothing."""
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


def _quote_text(override: str, sweep: bool) -> str:
    key, equals, value = override.partition("=")
    key = key.lstrip("+")
    if not equals or (_parses(override) and _is_quoted(override)):
        return override
    traits = {
        trait for found in declarations(Config) if found.covers(key) for trait in found.traits
    }
    if PROMPT in traits:
        return _quoted(override)
    if traits & {LITERAL, CODE}:
        if value.startswith("[") and value.endswith("]") and not _parses(override):
            items = (_as_text(item.strip()) for item in value[1:-1].split(","))
            return f"{key}=[{','.join(items)}]"
        if not _parses(override) or ("," in value and not sweep and not value.startswith("[")):
            return _quoted(override)
        if value.replace("_", "").replace(".", "").isdigit():  # the folder 007 is not the number 7
            return _quoted(override)
    return override


def _admit(override: str, known: set[str], only_shows: bool) -> str:
    """Let unknown keys through to our own validation, which reports them with the rest."""
    key, _, value = override.partition("=")
    if key == "exp":
        return f"+{override}"
    if key == "model.name" and set(value.split(",")) <= set(family_names()):
        return f"model={value}"  # which brings the family's other defaults
    if override.startswith(("+", "~", "hydra.", "hydra/")) or "@" in key:
        return override
    if key in keys.OPEN_KEYS or key.startswith(tuple(f"{name}." for name in keys.OPEN_KEYS)):
        return f"++{override}"
    if key == "train.freeze" and not value.startswith("["):
        return override if "," in value else f"{key}=[{value}]"
    return override if key in known or only_shows else f"++{override}"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def _is_quoted(override: str) -> bool:
    """Whether the user gave Hydra one quoted string, or a sweep over some."""
    value = override.partition("=")[2]
    return len(value) > 1 and value[0] in "'\"" and value[-1] == value[0]


def _quoted(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={_as_text(value)}"


def _as_text(value: str) -> str:
    """`value` in Hydra's quotes, with anything that looks like an interpolation escaped."""
    *heads, tail = value.split("${")
    backslashes = (len(head) - len(head.rstrip("\\")) for head in heads)
    escaped = [head + "\\" * (count + 1) for head, count in zip(heads, backslashes, strict=True)]
    return QuotedString("${".join([*escaped, tail]), Quote.single).with_quotes()
