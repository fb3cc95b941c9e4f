"""The one rule for what may leave a run's folder: to wandb, in a report, a name or an export.

- Keys that become shell text, such as `launcher.setup`, never leave.
- A value from the environment leaves as its expression: `${oc.env:ROOT}/corpus`.
- Text that may quote either, such as an error's message, leaves without those words.
- An export has only the keys that loading needs.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

from pydantic import ValidationError

from runner.config import keys
from runner.config.migrations import ADDED
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE, FRAMING, SHELL, keys_with

EXPRESSIONS = "from_environment"
SHELL_KEYS = tuple(keys_with(SHELL, Config))
# The tokenizer's files hold the chat template, so the path that it was read from isn't needed.
EXPORTED_KEYS = tuple(
    name
    for name, key in keys.DECLARED.items()
    if name != "data.chat_template" and (key.scope in (ARCHITECTURE, FRAMING) or name in ADDED)
)
# The built-in text is public. With these, an export of a run on it scores as the run did.
OF_BUILT_IN_TEXT = ("data.path", "data.split", "train.global_batch")
HIDDEN = "..."
INTERPOLATION = re.compile(r"(\$\{(?:[^{}]|\{[^{}]*\})*\})")  # with one level of nesting
# Shorter text turns up by chance, as `auto` does in other keys' values and `1` in a message.
SHORTEST_IN_VALUES, SHORTEST_IN_MESSAGES = 8, 4


class PublicView:
    """What may be shown of a run whose config has these `values`, by dotted key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._expressions: Mapping[str, str] = values.get(EXPRESSIONS) or {}

    @cached_property
    def values(self) -> dict[str, Any]:
        """Also hides what Lockstep has copied to other keys, such as a model's tokenizer."""
        public = {
            key: keys.map_texts(value, self._without_pieces)
            for key, value in self._values.items()
            if key != EXPRESSIONS and not _is_shell_text(key)
        }
        if (group := self._values.get("wandb.group")) in self._folders:  # a sweep's default
            public["wandb.group"] = self.folder_name(group)
        for name, expression in self._expressions.items():
            key, entry = keys.key_and_entry(name)
            if key in public:
                public[key] = public[key] | {entry: expression} if entry else expression
        return public

    def exported(self) -> dict[str, Any]:
        """A number or a choice stays even if it came from the environment, as loading needs it."""
        has_own_data = self._values.get("data.path") or self._values.get("data.provider")
        wanted = EXPORTED_KEYS if has_own_data else EXPORTED_KEYS + OF_BUILT_IN_TEXT
        exported = {key: self._values[key] for key in wanted if key in self._values}
        for key in exported:
            if self.values[key] != exported[key]:
                with contextlib.suppress(ValidationError):
                    keys.replace(Config(), {key: self.values[key]})
                    exported[key] = self.values[key]
        return exported

    def is_from_environment(self, key: str) -> bool:
        return self.values.get(key) != self._values.get(key) and not _is_shell_text(key)

    def folder_name(self, name: str) -> str:
        """The name of the run's folder, or of its sweep's."""
        expression = self._expressions.get("run_dir", "").rstrip("/")
        last = re.split(r"/(?![^{]*\})", expression)[-1]
        return last if "${" in last and name in self._folders else self._without_pieces(name)

    def message(self, text: str) -> str:
        """A message may quote a part of a value, or change its spelling, so words are hidden."""

        def public(found: re.Match[str]) -> str:
            is_private = any(word in found[0] or found[0] in word for word in self._private_words)
            return HIDDEN if is_private else found[0]

        return re.sub(rf"\w{{{SHORTEST_IN_MESSAGES},}}", public, self._without_pieces(text))

    @property
    def _folders(self) -> list[str]:
        return str(self._values.get("run_dir", "")).rstrip("/").split("/")[-2:]

    @cached_property
    def _pieces(self) -> dict[str, str]:
        """Each text that the environment gave, with the interpolation that stands for it."""
        pieces: dict[str, str] = {}
        for name, expression in self._expressions.items():
            key, entry = keys.key_and_entry(name)
            value = self._values.get(key)
            pieces.update(_pieces_of((value or {}).get(entry) if entry else value, expression))
        return pieces

    @cached_property
    def _private_words(self) -> set[str]:
        texts = [*self._pieces, *(text for k in SHELL_KEYS for text in _texts(self._values.get(k)))]
        return set(re.findall(rf"\w{{{SHORTEST_IN_MESSAGES},}}", " ".join(texts)))

    def _without_pieces(self, text: str) -> str:
        for piece in sorted(self._pieces, key=len, reverse=True):
            if len(piece) >= SHORTEST_IN_VALUES:
                text = text.replace(piece, self._pieces[piece])
        return text


def public_swept(swept: Mapping[str, Any]) -> dict[str, Any]:
    """Swept values as they were written. Shell text becomes a digest, which tells points apart."""
    return {
        key: hashlib.sha256(ascii(value).encode()).hexdigest()[:8]
        if _may_hold_shell_text(key, value)
        else value
        for key, value in swept.items()
    }


def public_command(arguments: Sequence[str]) -> list[str]:
    """A command line with only the values of our public keys. It may be a user's own script's."""

    def public(argument: str) -> str:
        name, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"[-+~\w./@]+", name):
            return argument if argument in ("-m", "--multirun") else HIDDEN
        key = name.lstrip("+~")
        is_ours = key.partition(".")[0] in (*Config.model_fields, "exp")
        return argument if is_ours and not _may_hold_shell_text(key, value) else f"{name}={HIDDEN}"

    return [*arguments[:1], *map(public, arguments[1:])]


def as_tree(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key as nested sections, which is how wandb and JSON files have them."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    return tree


def _is_shell_text(key: str) -> bool:
    """Whether `key` is one of `SHELL_KEYS`, or an entry of one."""
    return any(f"{key}.".startswith(f"{shell}.") for shell in SHELL_KEYS)


def _may_hold_shell_text(key: str, value: object) -> bool:
    """Also where a whole section is set, as in `launcher={setup: [...]}`."""
    is_section = any(shell.startswith(f"{key}.") for shell in SHELL_KEYS)
    return _is_shell_text(key) or (is_section and "{" in str(value))


def _pieces_of(value: object, expression: str) -> Iterator[tuple[str, str]]:
    """The parts of `value` that the interpolations in `expression` have become."""
    written = [expression]
    with contextlib.suppress(ValueError):
        written = list(_texts(json.loads(expression)))  # a list's expression is its JSON
    for text in _texts(value):
        if text in written:
            continue
        for candidate in written:
            parts = INTERPOLATION.split(candidate)
            if parts[1:] and (
                found := re.match("(.*)".join(map(re.escape, parts[::2])), text, re.S)
            ):
                yield from zip(found.groups(), parts[1::2], strict=True)
                break
        else:
            yield text, expression


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
