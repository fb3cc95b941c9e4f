"""Settings that would have no effect.

`unused_keys` finds the given keys whose `Needs` aren't met. `WatchedOptions` finds the entries of
`model.options` or `optim.options` that a user's code never reads.
"""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from runner.config import keys
from runner.config.request import Request
from runner.config.section import DEFINING, Declaration, Needs
from runner.config.task import Purpose
from runner.errors import InputError


def unused_keys(requests: Sequence[Request]) -> list[str]:
    """Check the keys that apply at no point of a run or sweep, and return a warning for each.

    Training that would be another run than the user asked for is refused. A key for another task,
    machine or layout only gets the warning, so that one command serves them all.
    """
    unused = dict(_unused(requests[0]))
    for request in requests[1:]:
        also = dict(_unused(request)) if unused else {}
        unused = {
            key: (need, is_fatal or also[key][1])
            for key, (need, is_fatal) in unused.items()
            if key in also
        }
    messages = {key: f"{key} has no effect: it needs {unused[key][0]}" for key in sorted(unused)}
    if refused := [message for key, message in messages.items() if unused[key][1]]:
        raise InputError.listing([f"{text}. Set that, or leave the key out" for text in refused])
    return [message for key, message in messages.items() if requests[0].was_typed(key)]


class WatchedOptions(dict[str, Any]):
    """A real dict, so that a config that holds it can still be serialized."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.unread = set(options)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:  # with this, `**options` goes through `__getitem__`
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.discard(name)
        return super().pop(name, *default)

    def items(self) -> Any:
        self.unread.clear()
        return super().items()

    def values(self) -> Any:
        self.unread.clear()
        return super().values()


def _unused(request: Request) -> Iterator[tuple[str, tuple[str, bool]]]:
    """Each given key with its most basic unmet condition, and whether that changes the run."""
    for name in request.unread_vars & request.typed:
        yield name, (f"another key that reads it, as in ${{{name}}}", False)
    for name in request.typed | request.in_presets:
        key = keys.declaration_of(name)
        if not (key and key.needs and request.is_singled_out(name)):
            continue
        if unmet := [need for need in key.needs if not need.is_met(request.config)]:
            yield name, (unmet[-1].text, _changes_the_run(request, key, unmet))


def _changes_the_run(request: Request, key: Declaration, unmet: list[Needs]) -> bool:
    if request.config.purpose is not Purpose.TRAIN or key.scope not in DEFINING:
        return False
    if any(need.of_machine for need in unmet):
        return False
    if attrgetter(key.name)(request.config) == key.default:
        return False
    if request.was_typed(key.name):
        return True
    # `model.moe.experts=0` on the command line is meant to switch a preset's `top_k` off.
    return not request.was_typed(key.name.partition(".")[0])
