"""The scheduler, by continuous batching: sequences join and leave the running batch at any step.

    add -> waiting -> admitted to a replica's next slot -> prefilled -> decoded -> evicted
              ^------------------- preempted, if the cache is outgrown ----'

The engine holds no tensor. A forward pass is one call of `run`, with a `Step` for each
data-parallel replica, and returns scores by [replica][row][token]. One `step()` with A and B
running, while C and D wait with prompts of 5 and 3 tokens:

    prefill    Step([C, D], first_slot=2)          tokens [2, 5], padded; samples their first tokens
    decode     Step([A, B, C, D], first_slot=0)    tokens [4, 1]

If B has now ended, D takes its slot, and the next `Step` tells the cache so with `moves=[(3, 1)]`.

Equal prompts that are admitted together share their prefill. If C, D and E have one prompt and F
another, the step has `shared=[0, 0, 0, 1]`: the model reads two rows, and each of the four samples
its own token and gets its own copy of the slot.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from runner.config.generate import GenerateConfig
from runner.errors import RunError
from runner.inference.codec import Codec
from runner.inference.completion import NOT_FINITE, Completion
from runner.inference.steps import Row, Score, Step

# The most prompt tokens in one prefill, padding included. It bounds the memory for their logits.
PREFILL_TOKENS = 1024
# Equal prompts wait for enough slots to share a prefill, but leave at most this share of them idle.
IDLE_FOR_SHARING = 0.25

RunSteps = Callable[[list[Step]], list[list[list[Score]]]]  # by replica, by row, by token


@dataclass
class _Slots:
    """One data-parallel replica's running sequences, in the order of their cache slots."""

    running: list[Completion] = field(default_factory=list)
    moves: list[tuple[int, int]] = field(default_factory=list)

    @property
    def positions(self) -> int:
        """How many each slot must hold."""
        return max([completion.positions for completion in self.running], default=1)

    def evict_finished(self) -> None:
        """Move the last sequence into each freed slot, so that the slots stay consecutive."""
        for slot in reversed(range(len(self.running))):
            if self.running[slot].over:
                last = self.running.pop()
                if slot < len(self.running):
                    self.running[slot] = last
                    self.moves.append((len(self.running), slot))


@dataclass
class _Prefill:
    """What one replica admits in a step."""

    positions: int  # that each of the replica's slots must hold
    longest: int = 0
    completions: list[Completion] = field(default_factory=list)
    shared: list[int] = field(default_factory=list)  # for each, the index of its history
    histories: dict[Hashable, int] = field(default_factory=dict)

    def add(self, completion: Completion, history: Hashable) -> None:
        self.completions.append(completion)
        self.shared.append(self.histories.setdefault(history, len(self.histories)))
        self.positions = max(self.positions, completion.positions)
        self.longest = max(self.longest, completion.prefill_length)


class Engine:
    """Unless `cached`, each step runs the whole sequences again."""

    def __init__(self, run: RunSteps, replicas: int, config: GenerateConfig, cached: bool) -> None:
        self._run, self._config, self._cached = run, config, cached
        self._batches = [_Slots() for _ in range(replicas)]
        self._waiting: deque[Completion] = deque()
        self._running_since: float | None = None
        self._most_idle = int(config.batch_size * IDLE_FOR_SHARING)

    @property
    def load(self) -> int:
        """How many completions are waiting or running."""
        return len(self._waiting) + sum(len(batch.running) for batch in self._batches)

    def add(self, completions: Iterable[Completion]) -> None:
        self._waiting += completions

    def complete(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        """Yield `completions` in order, each as soon as it and those before it are done."""
        capacity = self._config.batch_size * len(self._batches) + self._most_idle
        source, pending = iter(completions), deque[Completion]()
        while True:
            while self.load < capacity and (completion := next(source, None)):
                self.add([completion])
                pending.append(completion)
            if not pending:
                return
            self.step()
            while pending and pending[0].over:
                yield checked_finite(pending.popleft())

    def step(self) -> list[Completion]:
        """Prefill new requests, then run one decode step. Returns the completions that ran."""
        self._evict_finished()
        admitted, shared = self._admit()
        running = [completion for batch in self._batches for completion in batch.running]
        if not self._cached:
            self._recompute_each()
            return running
        prefill = True
        while any(admitted):
            self._forward(admitted, prefill, shared)
            # A prompt that needs several chunks of prefill is never admitted with another.
            admitted = [group if any(c.is_prefilling for c in group) else [] for group in admitted]
            prefill = False
        self._evict_finished()
        self._preempt()
        if any(batch.running for batch in self._batches):
            self._forward([batch.running for batch in self._batches], prefill=False)
            self._evict_finished()
        return running

    def ping(self) -> None:
        """Return once every rank has answered, without running the model."""
        self._timed_run([])

    def waiting_s(self) -> float:
        """How long the current forward pass or ping has taken so far. Any thread may ask."""
        since = self._running_since
        return 0.0 if since is None else time.monotonic() - since

    def _timed_run(self, steps: list[Step]) -> list[list[list[Score]]]:
        self._running_since = time.monotonic()
        scores = self._run(steps)
        self._running_since = None
        return scores

    def _recompute_each(self) -> None:
        """A step without the cache. Each sequence runs alone, as a layer might read padding."""
        for peers in itertools.zip_longest(*(batch.running for batch in self._batches)):
            self._forward([[peer] if peer else [] for peer in peers], prefill=True)
        self._evict_finished()

    def _preempt(self) -> None:
        """Where sequences have outgrown `generate.cache_tokens`, the last ones wait again."""
        for batch in self._batches:
            while not self._cache_holds(len(batch.running), batch.positions):
                self._waiting.appendleft(batch.running.pop())
                self._waiting[0].preempt()

    def _evict_finished(self) -> None:
        for batch in self._batches:
            batch.evict_finished()

    def _admit(self) -> tuple[list[list[Completion]], list[list[int]]]:
        """Admit waiting requests in order, each to the least loaded replica, while they fit.

        Returns each replica's new completions, and its `Step.shared`.
        """
        self._waiting = deque(c for c in self._waiting if not c.abandoned)
        pairs = [(batch, _Prefill(batch.positions)) for batch in self._batches]
        while self._waiting:
            batch, prefill = min(pairs, key=lambda pair: len(pair[0].running))
            history = self._waiting[0].history
            if not self._next_fits(len(batch.running), prefill, history in prefill.histories):
                break
            batch.running.append(self._waiting.popleft())
            prefill.add(batch.running[-1], history)
        shared = [p.shared if len(p.histories) < len(p.shared) else [] for _, p in pairs]
        return [prefill.completions for _, prefill in pairs], shared

    def _next_fits(self, running: int, prefill: _Prefill, is_shared: bool) -> bool:
        first, free = self._waiting[0], self._config.batch_size - running
        if not (free and self._cache_holds(running + 1, max(prefill.positions, first.positions))):
            return False
        if is_shared:
            return True
        may_wait = self._cached and free < min(self._most_idle, len(self._waiting))
        if may_wait and all(self._waiting[i].prompt == first.prompt for i in range(1, free + 1)):
            return False  # one that could share this prefill would be left behind
        rows = len(prefill.histories) + 1
        return rows == 1 or rows * max(prefill.longest, first.prefill_length) <= PREFILL_TOKENS

    def _cache_holds(self, sequences: int, positions: int) -> bool:
        return sequences <= 1 or sequences * positions <= self._config.cache_tokens

    def _forward(
        self, groups: list[list[Completion]], prefill: bool, shared: Sequence[list[int]] = ()
    ) -> None:
        """One forward pass over `groups`, which occupy each replica's last slots."""
        codec = next(filter(None, groups))[0].codec
        steps = []
        for replica, (batch, group) in enumerate(zip(self._batches, groups, strict=True)):
            rows = [completion.next_row(PREFILL_TOKENS, self._cached) for completion in group]
            slot = len(batch.running) - len(group) if self._cached else 0
            moves, batch.moves = batch.moves if self._cached else [], []
            sharing = shared[replica] if shared and group else ()
            rows = rows or [dummy_row(codec, prefill)]
            steps.append(Step(rows, slot, moves, max(2, batch.positions), sharing))
        for group, step, results in zip(groups, steps, self._timed_run(steps), strict=True):
            for completion, row, scores in zip(group, step.rows, results, strict=False):
                completion.advance(row, scores)


def dummy_row(codec: Codec, prefill: bool) -> Row:
    """For an idle replica, as the collectives of experts and FSDP need every rank."""
    return codec.format.row([0], Row([0], start=0 if prefill else 1))


def checked_finite(completion: Completion) -> Completion:
    """Returns `completion`, or raises if its scores were not finite."""
    if completion.ending == "not finite":
        raise RunError(NOT_FINITE)
    return completion
