"""Quoting the prompts and paths of a command line, which Hydra's grammar would refuse or misread.

It also expands the shorthands `exp=NAME` and `model.name=FAMILY`, and a list of one item without
its brackets, as in `train.freeze=GLOB`.
"""

import re
import shlex
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from runner.cli.calc import quote_expressions
from runner.config import keys
from runner.config.family import family_names
from runner.config.section import CODE, LITERAL, PROMPT
from runner.errors import InputError

LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*(?:,|$)""")


def rewrite_overrides(
    overrides: Sequence[str], flags: Sequence[str], *, sweep: bool, strict: bool = False
) -> list[str]:
    """The overrides as Hydra needs them. In a `sweep`, commas in a path separate its points.

    Unless `strict`, unknown keys pass through Hydra, so that validation reports them with the rest.
    """
    texts = [_quote_text(override, sweep) for override in overrides]
    for broken in (override for override in texts if not _parse(override)):
        if "=" not in broken:
            raise InputError(f"{broken!r} is not of the form key=value; --help lists the keys")
        fixed = [item if _parse(item) else _with_quoted_value(item) for item in texts]
        raise InputError(
            f"Hydra can't parse {broken}. If its value is text, quote it for Hydra too:\n"
            f"  python -m runner {shlex.join([*flags, *fixed])}"
        )
    return [_expand(override, strict) for override in texts]


def escape_interpolations(text: str, keep: str = "(?!)") -> str:
    """`text` with each `${` escaped for OmegaConf, unless what follows matches the regex `keep`."""
    return re.sub(rf"(\\*)\$\{{(?!{keep})", r"\1\1\\${", text)


def quoted(text: str, keep: str = "(?!)") -> str:
    """`text` as the value of an override. See `escape_interpolations` for `keep`."""
    return QuotedString(escape_interpolations(text, keep), Quote.single).with_quotes()


def _quote_text(override: str, sweep: bool) -> str:
    key, equals, value = override.partition("=")
    parsed, name = _parse(override), key.lstrip("+")
    if not equals or (parsed and value[:1] in ("'", '"') and value[-1] == value[0]):
        return override
    traits = declared.traits if (declared := keys.declaration_of(name)) else frozenset()
    if PROMPT in traits:
        return _with_quoted_value(override)
    if not traits & {LITERAL, CODE}:
        return quote_expressions(override)
    if value.startswith("[") and value.endswith("]"):
        lists = [LIST_ITEM.findall(items) for items in value[1:-1].split("],[")]  # as in a sweep
        if not parsed or any(_is_number(item) for items in lists for item in items):
            return f"{key}={','.join(map(_quote_list, lists))}"
    has_commas = parsed and parsed.is_sweep_override() and "," in value and value[0] != "["
    if not parsed or _is_number(value) or (has_commas and not sweep):
        return f"{key}={_quote_path(value)}"
    return override


def _expand(override: str, strict: bool) -> str:
    key, _, value = override.partition("=")
    if key == "exp":
        return f"+{override}"
    if key == "model.name" and set(value.split(",")) <= set(family_names()):
        return f"model={value}"  # which brings the family's other defaults
    if key in ("train.freeze", "callbacks") and not value.startswith("[") and "," not in value:
        return f"{key}=[{'' if value == 'null' else value}]"
    declared = keys.declaration_of(key)
    is_unknown = not declared and re.fullmatch(r"(?!hydra\.)[\w-]+(\.[\w-]+)+", key)
    if (declared and declared.is_open) or (is_unknown and not strict):
        return f"++{override}"
    return override


def _parse(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None


def _with_quoted_value(override: str) -> str:
    key, _, value = override.partition("=")
    return f"{key}={quoted(value)}"


def _is_number(text: str) -> bool:
    """Whether Hydra would read `text` as a number. The folder 007 is not 7, nor 1e-3 0.001."""
    return re.fullmatch(r"[+-]?[\d_.]+([eE][+-]?\d+)?", text) is not None


def _quote_list(paths: Sequence[str]) -> str:
    items = (p if p[0] in "'\"" and p[-1] == p[0] else _quote_path(p) for p in paths)
    return f"[{','.join(items)}]"


def _quote_path(path: str) -> str:
    """A path keeps the interpolations of config keys and of the standard resolvers."""
    names = "|".join(map(re.escape, [*keys.DECLARED, "config_dir"]))
    return quoted(path, keep=rf"oc\.\w+:|hydra:|now:|calc:|vars\.|(?:{names})\}}")
