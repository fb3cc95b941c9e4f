"""`data.skip`: a run reads positions 0, 1, 2 and on, which map to the samples not skipped."""

from collections.abc import Iterable, Iterator, Sequence

Ranges = Iterable[Sequence[int]]  # each is a start and a stop, in sample numbers


def merged(ranges: Ranges) -> list[tuple[int, int]]:
    """The same samples as the fewest ranges, in order."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted(map(tuple, ranges)):
        if result and start <= result[-1][1]:
            start, stop = result[-1][0], max(stop, result.pop()[1])
        result.append((start, stop))
    return result


def sample_numbers(positions: Iterable[int], skip: Ranges) -> list[int]:
    """The samples that are read at `positions`."""
    numbers = list(positions)
    for start, stop in merged(skip):
        numbers = [number + stop - start if number >= start else number for number in numbers]
    return numbers


def skip_problems(saved: Ranges, now: Ranges, consumed: int) -> Iterator[str]:
    """Yields a message if `now` would have given other samples at the `consumed` positions."""
    saved, now = merged(saved), merged(now)
    reached = sample_numbers([consumed - 1], saved)[0] + 1
    before, after = ([r for r in ranges if r[0] < reached] for ranges in (saved, now))
    if before != after:
        spelled = ",".join(f"[{start},{stop}]" for start, stop in before)
        yield (
            f"data.skip has changed for samples below {reached}, which this checkpoint has passed, "
            f"so others would be repeated or missed. Below that it must stay [{spelled}]; to leave "
            "out earlier samples, resume from an earlier checkpoint with checkpoint.branch"
        )
