"""From the tree that Hydra composed to a typed request."""

import copy
import difflib
import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter, getitem
from typing import Any

from pydantic import ValidationError

from runner.config import keys
from runner.config.migrations import RETIRED
from runner.config.parallel import DP
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE, CORPUS, FRAMING, SOURCE
from runner.config.timeline import LENGTHS

DEFAULT_STEPS = 1000
STARTS = ("model.pretrained", "checkpoint.load", "checkpoint.branch")


@dataclass(frozen=True)
class Request:
    """A config, and where its values came from. A key in none of the sets has its default."""

    config: Config
    typed: frozenset[str] = frozenset()  # on the command line
    in_presets: frozenset[str] = frozenset()  # set by an experiment file, or any other of a user's
    inherited: frozenset[str] = frozenset()  # from a checkpoint or a published model
    unread_vars: frozenset[str] = frozenset()  # the `vars.NAME` that no other key refers to

    def was_typed(self, key: str) -> bool:
        """Whether `key` was typed, or a key inside it."""
        return _has(self.typed, key)

    def is_given(self, key: str) -> bool:
        """Whether the user set `key` or a key inside it, on the command line or in a preset."""
        return _has(self.typed, key) or _has(self.in_presets, key)

    @property
    def describes_a_run(self) -> bool:
        """Whether it gives a key of the model or the data, and so isn't just a bare resume."""
        return any(map(self.is_given, keys.in_scope(ARCHITECTURE, SOURCE, CORPUS, FRAMING)))

    def is_singled_out(self, key: str) -> bool:
        """`is_given`, unless by a file that lists every key, as a run's `config.yaml` does.

        Only then does a key without effect show that the user expects another run.
        """
        lists_all = len(self.in_presets) > len(keys.NAMES) / 2
        return self.was_typed(key) if lists_all else self.is_given(key)

    def is_set(self, key: str) -> bool:
        """Whether `key` is given or inherited, so that no default may be chosen for it."""
        return self.is_given(key) or _has(self.inherited, key)

    def replace(self, changes: Mapping[str, Any]) -> "Request":
        return replace(self, config=keys.replace(self.config, changes)) if changes else self

    def with_auto_dp(self, is_auto: bool) -> "Request":
        """With `parallel.dp` left to each start, or else fixed at its value."""
        if is_auto == self.config.has_auto_dp:
            return self
        others = [key for key in self.config.from_machine if key != DP]
        return self.replace({"from_machine": [*others, DP] if is_auto else others})

    def without(self, *names: str) -> "Request":
        """As if no preset had set these keys, whose default is null."""
        request = self.replace(dict.fromkeys(names))
        return replace(request, in_presets=self.in_presets.difference(names))

    def moved(self, key: str, target: str) -> "Request":
        """As if the user had given the value of `key` to `target` instead."""

        def renamed(name: str) -> str:
            return target if name == key else name

        expressions = {renamed(name): text for name, text in self.config.from_environment.items()}
        changes = {key: None, target: attrgetter(key)(self.config), "from_environment": expressions}
        return replace(
            self.replace(changes),
            typed=frozenset(map(renamed, self.typed)),
            in_presets=frozenset(map(renamed, self.in_presets)),
        )


def parse(
    tree: Mapping[str, Any], typed: frozenset[str], in_presets: frozenset[str]
) -> tuple[Request, dict[str, str]]:
    """Validate `tree` against the schema. Also returns each bad key's problem.

    A bad key falls back to its default, so that the checks between keys can still run and the
    user gets all problems in one message.
    """
    problems: dict[str, str] = {}
    parallel = tree.get("parallel")
    if is_auto := isinstance(parallel, Mapping) and parallel.get("dp") == "auto":
        tree = {**tree, "parallel": {**tree["parallel"], "dp": 1}}
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        tree = copy.deepcopy(dict(tree))
        for detail in error.errors():
            key, value = _remove(tree, detail["loc"])
            if isinstance(value, list) and (inner := _key_in_entry(detail)):
                problems[key] = f"{keys.spell(key, value)}: {inner}"
            elif detail["type"] == "extra_forbidden" and key:
                key = next(iter(keys.flatten({key: value})), key)
                # A stored `config.yaml` serves as a preset, and lists the keys of its release.
                if key in typed or key not in RETIRED or value != RETIRED[key].kept:
                    problems[key] = not_a_key(key)
            elif key:
                reason = "it should be auto, or 1 or more" if key == DP else _reason(detail)
                problems[key] = f"{keys.spell(key, value)}: {reason}"
        config = Config.model_validate(tree)
    # A `config.yaml` that serves as a preset has the dp that its run chose, which is then fixed.
    request = Request(config, typed, in_presets).with_auto_dp(is_auto)
    return _with_one_of_each(request), problems


def not_a_key(key: str) -> str:
    """The message for a key that the schema doesn't have."""
    if key in RETIRED:
        return f"{key} is no longer a key: {RETIRED[key].now}; leave it out"
    if key.startswith("exp."):
        return f"{key} is not a key; an experiment file must begin with `# @package _global_`"
    return f"{key} is not a key{suggest(key, keys.DECLARED)}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a sentence that offers the choices nearest to `word`, if any is near."""
    choices = list(choices)
    same_ending = [choice for choice in choices if choice.endswith(f".{word.split('.')[-1]}")]
    near = difflib.get_close_matches(word, choices, n=1, cutoff=0.7) + same_ending
    return f"; did you mean {' or '.join(dict.fromkeys(near))}?" if near else ""


def _has(names: frozenset[str], key: str) -> bool:
    return key in names or any(name.startswith(f"{key}.") for name in names)


def _remove(tree: Any, location: tuple[int | str, ...]) -> tuple[str, Any]:
    """Take out the key that an error is about. Returns no key if an earlier error took it."""
    path = location[:1]
    while path != location and ".".join(map(str, path)) not in keys.NAMES:
        path = location[: len(path) + 1]
    section = functools.reduce(getitem, path[:-1], tree)
    return (".".join(map(str, path)), section.pop(path[-1])) if path[-1] in section else ("", None)


def _key_in_entry(detail: Mapping[str, Any]) -> str | None:
    """The problem, if it is with a key of a list's entry, such as a phase's `at`."""
    for index, name in itertools.pairwise(detail["loc"]):
        if isinstance(index, int) and isinstance(name, str):
            known = {"extra_forbidden": " is not a key of an entry", "missing": " is missing"}
            return name + known.get(detail["type"], f": {_reason(detail)}")
    return None


def _reason(detail: Mapping[str, Any]) -> str:
    if detail["type"] in ("missing", "too_long"):
        return "the list has too few values" if detail["type"] == "missing" else "too many values"
    message: str = detail["msg"].replace("valid tuple", "list, in square brackets")
    return (
        message.removeprefix("Value error, ")
        .replace("Input should", "it should")
        .replace("a valid integer", "an integer")
        .replace("valid ", "")
    )


def _with_one_of_each(request: Request) -> Request:
    """Of the keys that give the run's length, or its start, a typed one replaces a preset's."""
    for choice in (LENGTHS, STARTS):
        chosen = {key for key in choice if attrgetter(key)(request.config)}
        if chosen & request.typed:
            request = request.without(*chosen - request.typed)
        elif not chosen and choice is LENGTHS:
            request = request.replace({"train.steps": DEFAULT_STEPS})
    return request
