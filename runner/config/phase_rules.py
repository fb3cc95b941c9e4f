"""Checks of a run's length and of `data.phases`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter

from runner.config.batches import Progress
from runner.config.schema import Config
from runner.config.timeline import LENGTHS, Timeline, phase_configs

Rule = Callable[[Config], Iterable[str]]


def in_every_phase(config: Config, *rules: Rule) -> Iterator[str]:
    """What `rules` find in any phase. A problem is reported once, with its first phase."""
    seen = set()
    for number, phase in enumerate(phase_configs(config)):
        place = f"in the phase at {config.data.phases[number - 1].at:g}, " if number else ""
        for problem in (problem for rule in rules for problem in rule(phase)):
            if problem not in seen:
                seen.add(problem)
                yield f"data.phases: {place}{problem}" if place else problem


def timeline_problems(config: Config) -> Iterator[str]:
    data = config.data
    if len(given := [key for key in LENGTHS if attrgetter(key)(config)]) > 1:
        yield f"{given[0]} and {given[1]} both give the length of the run; set only one"
    for earlier, later in pairwise(data.phases):
        if later.at <= earlier.at:
            yield f"data.phases: at={later.at:g} follows at={earlier.at:g}; list them in order"
    for phase in data.phases:
        place = f"data.phases: the phase at {phase.at:g}"
        if data.provider is not None and (phase.weights is not None or phase.seq_len):
            yield f"{place} can change only global_batch, as data.provider makes the samples"
        elif phase.weights is None:
            continue
        elif len(data.paths) < 2:
            yield f"{place} has weights, which need several paths in data.path"
        elif len(phase.weights) != len(data.paths):
            yield (
                f"{place} has {len(phase.weights)} weights and data.path has {len(data.paths)} "
                "paths; give one weight for each path"
            )
        elif not any(phase.weights):
            yield f"{place} needs a weight above zero"


def empty_phases(config: Config) -> Iterator[str]:
    """The phases in which no step would begin. The run's length must be known."""
    timeline = Timeline(config)
    starts = timeline.phase_starts(Progress())
    for number, phase in enumerate(config.data.phases, 1):
        if number not in starts:
            yield (
                f"data.phases: the phase at {phase.at:g} has no step in a run of "
                f"{timeline.last_step(Progress())} steps; begin it earlier, or lengthen the run"
            )
