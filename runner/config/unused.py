"""Warnings for keys that were typed on the command line but have no effect."""

from collections.abc import Iterator, Sequence

from runner.config.declarations import declarations
from runner.config.request import Request
from runner.config.schema import Config


def unused_keys(requests: Sequence[Request]) -> list[str]:
    """A warning for each typed key that applies at no point of a run or sweep."""
    at_points = [dict(_unmet(request)) for request in requests]
    return [
        f"{key} has no effect: it needs {needs}"
        for key, needs in sorted(at_points[0].items())
        if all(key in point for point in at_points)
    ]


def _unmet(request: Request) -> Iterator[tuple[str, str]]:
    """Each typed key with each of its unmet conditions, the most basic one last."""
    for declared in declarations(Config):
        for key in filter(declared.covers, request.typed):
            yield from ((key, n.text) for n in declared.needs if not n.is_met(request.config))
