"""Which keys the command line, the presets and the environment set. Hydra's config doesn't say."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hydra._internal.defaults_list import create_defaults_list
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from runner.cli.config_files import BUILT_IN
from runner.config import keys

GROUPS = ("model", "ddp", "precision", "launcher")  # choosing an option sets `GROUP.name`


def typed_keys(overrides: Iterable[str]) -> frozenset[str]:
    """`optim={lr:1}` sets `optim.lr`, and `ddp=fsdp` sets `ddp.name`."""
    found: set[str] = set()
    for override in overrides:
        key, _, text = override.lstrip("+~").partition("=")
        value = text.startswith("{") and OverridesParser.create().parse_override(override).value()
        if isinstance(value, dict):
            found |= _entries({key: value}).keys()
        else:
            found.add(f"{key}.name" if key in GROUPS else key)
    return frozenset(found)


def preset_keys(overrides: Sequence[str]) -> frozenset[str]:
    """The keys that the config files of this command set, whatever values they give them."""
    loader, hydra = GlobalHydra.instance().config_loader(), HydraConfig.get()
    own: Any = OmegaConf.to_container(hydra.overrides.hydra)  # as `hydra.searchpath`
    picks = [
        override
        for override in overrides
        if re.split("[=@]", override.lstrip("+~"))[0] not in keys.NAMES
    ]
    return _keys_in_files(loader, hydra.job.config_name, (*own, *picks))


@functools.lru_cache(maxsize=64)  # the points of a sweep mostly share their files
def _keys_in_files(loader: Any, primary: str, overrides: tuple[str, ...]) -> frozenset[str]:
    parsed, files = loader._parse_overrides_and_create_caching_repo(primary, list(overrides))
    composed = create_defaults_list(files, primary, parsed, prepend_hydra=True, skip_missing=True)
    found = {f"{group}.name" for group in GROUPS if group in composed.overrides.override_choices}
    for entry in composed.defaults:
        if (entry.package or "").partition(".")[0] == "hydra":
            continue
        file = files.load_config(entry.config_path)
        if not _holds_defaults(file.path, str(entry.config_path)):
            tree: Any = OmegaConf.to_container(file.config)
            found |= _entries({entry.package: tree} if entry.package else tree).keys()
    return frozenset(found)


def _holds_defaults(source: str, name: str) -> bool:
    """The schema, a family's keys and our own files outside `exp/` are defaults, not presets."""
    is_ours = source == f"file://{BUILT_IN}" and not name.startswith("exp/")
    return is_ours or (
        source.startswith("structured:") and name.split("/")[0] in ("schema", "model")
    )


def environment_expressions(written: Mapping[str, Any]) -> dict[str, str]:
    """The keys whose values come from the environment, even through other keys, as written."""
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, default=str)
        for key, value in _entries(written).items()
        if "${" in str(value) and not key.startswith("from_environment.")
    }
    found: dict[str, str] = {}
    sources = ["oc.env", "job.env_set"]
    while new := {k: t for k, t in texts.items() if k not in found and _reads_any(t, sources)}:
        found |= new
        sources = list(new)
    return found


def _reads_any(text: str, names: Sequence[str]) -> bool:
    """Whether an interpolation may read one of `names`: in full, relatively, or in its section."""
    words = {word.strip(".") for word in re.findall(r"[\w.-]+", text[text.index("${") :])}
    words |= {part for word in words for part in word.split("-")}  # as in ${calc:vars.a-1}
    return any(
        f".{word}." in f".{name}." or word.startswith(f"{name}.")
        for word in words
        for name in names
    )


def _entries(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """As `keys.flatten`, but with each entry of an open key, such as `vars.width`, on its own."""
    return dict(_walk(tree, prefix))


def _walk(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and prefix.rstrip(".") not in keys.OPEN_KEYS:
            yield from _walk(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
