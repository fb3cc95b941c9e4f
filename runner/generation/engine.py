"""Which sequences go through the model next. They join and leave the batch at any step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from runner.config.generate import GenerateConfig
from runner.errors import RunError
from runner.generation.completion import NOT_FINITE, Completion
from runner.generation.steps import Row, Score, Step

# The most prompt tokens in one pass, padding included. It bounds the memory for their logits.
PASS_TOKENS = 1024

RunSteps = Callable[[list[Step]], list[list[list[Score]]]]  # by replica, by row, by token


@dataclass
class _Bench:
    """The seats of one data-parallel replica."""

    seated: list[Completion] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)

    def vacate(self) -> None:
        """Fill each freed seat from the last one."""
        for seat in reversed(range(len(self.seated))):
            if self.seated[seat].over:
                last = self.seated.pop()
                if seat < len(self.seated):
                    self.seated[seat] = last
                    self.moves.append((len(self.seated), seat))


class Engine:
    def __init__(self, run: RunSteps, replicas: int, config: GenerateConfig, cached: bool) -> None:
        self._run, self._config, self._cached = run, config, cached
        self._benches = [_Bench() for _ in range(replicas)]
        self._waiting: deque[Completion] = deque()

    @property
    def load(self) -> int:
        """How many completions are waiting or seated."""
        return len(self._waiting) + sum(len(bench.seated) for bench in self._benches)

    def add(self, completions: Iterable[Completion]) -> None:
        self._waiting += completions

    def complete(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        """Yield `completions` in order, each as soon as it and those before it are done."""
        capacity = self._config.batch_size * len(self._benches)
        source, pending = iter(completions), deque[Completion]()
        while True:
            while self.load < capacity and (completion := next(source, None)):
                self.add([completion])
                pending.append(completion)
            if not pending:
                return
            self.step()
            while pending and pending[0].over:
                yield sound(pending.popleft())

    def step(self) -> list[Completion]:
        """Let newcomers read their prompts, then give everyone a token. Returns who took part."""
        self._vacate()
        newcomers = self._admit()
        taking_part = [completion for bench in self._benches for completion in bench.seated]
        first_pass = True
        while any(newcomers):
            self._pass(newcomers, first_pass)
            # Only a prompt that has a pass to itself is long enough to need another.
            newcomers = [
                group * (len(group) == 1 and group[0].reading_prompt) for group in newcomers
            ]
            first_pass = False
        self._vacate()
        if any(bench.seated for bench in self._benches):
            self._pass([bench.seated for bench in self._benches], first_pass=not self._cached)
            self._vacate()
        return taking_part

    def _vacate(self) -> None:
        for bench in self._benches:
            bench.vacate()

    def _admit(self) -> list[list[Completion]]:
        """Seat the waiting in turn, each at the emptiest replica, for as long as they fit."""
        self._waiting = deque(c for c in self._waiting if not c.abandoned)
        groups: list[list[Completion]] = [[] for _ in self._benches]
        while self._waiting:
            pairs = zip(self._benches, groups, strict=True)
            bench, group = min(pairs, key=lambda pair: len(pair[0].seated))
            if not self._fits([*bench.seated, self._waiting[0]], [*group, self._waiting[0]]):
                break
            group.append(self._waiting.popleft())
            bench.seated.append(group[-1])
        return groups

    def _fits(self, seated: list[Completion], group: list[Completion]) -> bool:
        cache_tokens = len(seated) * max(c.positions for c in seated)
        pass_tokens = len(group) * max(len(c.prompt) for c in group)
        return (
            len(seated) <= self._config.batch_size
            and (len(seated) == 1 or cache_tokens <= self._config.cache_tokens)
            and (len(group) == 1 or pass_tokens <= PASS_TOKENS)
        )

    def _pass(self, groups: list[list[Completion]], first_pass: bool) -> None:
        """One forward pass over `groups`, which hold the last seats of each replica."""
        has_encoder = next(filter(None, groups))[0].codec.has_encoder
        steps = []
        for bench, group in zip(self._benches, groups, strict=True):
            rows = [completion.next_row(PASS_TOKENS, self._cached) for completion in group]
            seat = len(bench.seated) - len(group)
            positions = max((completion.positions for completion in bench.seated), default=2)
            rows = rows or blank_step(seat, has_encoder, first_pass).rows
            steps.append(Step(rows, seat, bench.moves, positions))
            bench.moves = []
        for group, step, answers in zip(groups, steps, self._run(steps), strict=True):
            for completion, row, scores in zip(group, step.rows, answers, strict=False):
                completion.advance(row, scores)


def blank_step(seat: int, has_encoder: bool, first_pass: bool) -> Step:
    """For a replica with nothing to do. It runs all the same: experts and FSDP need every rank."""
    source = [0] if has_encoder and first_pass else []
    return Step([Row([0], int(not first_pass), source, int(has_encoder))], seat, [], 2)


def sound(completion: Completion) -> Completion:
    """`completion`, unless the model broke down on it."""
    if completion.ending == "not finite":
        raise RunError(NOT_FINITE)
    return completion
