"""Warnings for keys that were typed on the command line but have no effect."""

from collections.abc import Collection, Iterator, Sequence

from runner.config.declarations import declarations
from runner.config.request import Request
from runner.config.schema import Config


def unused_keys(requests: Sequence[Request]) -> list[str]:
    """A warning for each typed key that applies at no point of a run or sweep."""
    unused = dict(_unmet(requests[0], requests[0].typed))
    for request in requests[1:]:
        if not unused:
            break
        unmet = dict(_unmet(request, request.typed & unused.keys()))
        unused = {key: needs for key, needs in unused.items() if key in unmet}
    return [f"{key} has no effect: it needs {needs}" for key, needs in sorted(unused.items())]


def _unmet(request: Request, typed: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each of the `typed` keys with each of its unmet conditions, the most basic one last."""
    # A callback may read any variable, from `run.config.vars`.
    for key in () if request.config.callbacks else request.unread_vars.intersection(typed):
        yield key, f"another key that reads it, as in ${{{key}}}"
    for declared in declarations(Config):
        for key in filter(declared.covers, typed):
            yield from ((key, n.text) for n in declared.needs if not n.is_met(request.config))
