"""Decoding a known list of prompts between training steps, for GRPO and `eval.generate`.

Each data-parallel replica decodes its own share of the asks, and the answers are all-gathered at
the end. All ranks of a replica run the same engine, so only the sampled tokens pass between them.

    asks          a a a a b b b b c c c c      three groups, each with one prompt
    dp=2          replica 0: a and c           replica 1: b
    train.exact   with generate.batch_size=8, the batches are [a, b] and [c] at any dp

A kernel's bits depend on its shapes, and so on what is decoded together. Under `train.exact` the
asks are therefore cut into batches before they are dealt out, and each gets a new engine and cache.

Expert parallelism joins several replicas in the collectives of every pass, and so does FSDP if the
weights are too large to stay gathered. Those replicas agree on each pass before they take it, and
one that has no use for it runs a dummy row.
"""

import contextlib
import enum
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.inference.cache import SlotCache
from runner.inference.codec import Codec
from runner.inference.completion import Completion, Ending
from runner.inference.engine import Engine, dummy_row
from runner.inference.fixed_weights import fixed_weights
from runner.inference.options import Options
from runner.inference.ranks import Replica, gathered_scores, uses_cache
from runner.inference.steps import Score, Step
from runner.pipeline.model import Model

REPLICA_AXES = ("tp", "cp", "pp")
PASSES_TO_REPAY_PACKING = 32


class Ask(NamedTuple):
    prompt: list[int]
    options: Options
    seed: int


class Answer(NamedTuple):
    tokens: list[int]  # with the end token, if it ended by one
    # Of softmax(logits / temperature), or of the plain softmax if greedy. No filter, penalty or
    # ban changes them.
    log_probs: list[float]
    text: str
    ending: Ending


class _Pass(enum.IntEnum):
    """What a replica wants next, in the order of priority. An encoder runs only in a prefill."""

    NONE = 0
    DECODE = 1
    PREFILL = 2


class Decoder:
    """Decodes with `model`'s weights, as they are at each call. All ranks make one."""

    def __init__(self, model: Model, codec: Codec, config: Config) -> None:
        self.model, self.codec, self.config = model, codec, config
        self._replica = Replica(model, codec, pack_weights=False, rollouts=True)
        self._cached: bool | None = None  # known after the first call
        self._dummy_cache = SlotCache()  # so that dummy rows leave the real one's shapes alone
        self._own_ranks = self._in_step = Group()  # the replica, and all who join in its passes

    def answer(self, asks: Sequence[Ask], *, drops_gradients: bool = False) -> list[Answer]:
        """All ranks call it with the same `asks`, and get the same answers, or the same error.

        If nobody will read the last step's gradients, `drops_gradients` lets it use their memory
        for the cache and for packed weights.
        """
        if not asks:
            return []
        mesh, answers = self.model.mesh, dict[int, Answer]()
        batches = self._own_batches(self._checked_groups(asks))
        with contextlib.ExitStack() as stack:
            data_parallel = self.model.data_parallel
            if drops_gradients:
                stack.enter_context(data_parallel.without_gradients())
            self._prepare(stack.enter_context(data_parallel.keeping_weights_gathered()))
            stack.enter_context(fixed_weights(self.model, packs=self._may_be_long(asks)))
            for batch in batches:
                answers |= zip(batch, self._decode([asks[i] for i in batch]), strict=True)
            while (wanted := self._agree_on(_Pass.NONE)) != _Pass.NONE:
                self._run_dummy(wanted)
        answers = dict(mesh.host.all_gather_items(answers.items() if mesh.is_loss_rank else ()))
        return [answers[index] for index in range(len(asks))]

    def _checked_groups(self, asks: Sequence[Ask]) -> list[list[int]]:
        """The indices of each run of equal prompts. Every rank checks all, and so raises alike."""
        groups = []
        for prompt, run in itertools.groupby(range(len(asks)), lambda index: asks[index].prompt):
            groups.append(list(run))
            length = len(self.codec.format.first_tokens(self.codec.checked(prompt)))
            for index in groups[-1]:
                asks[index].options.max_tokens_after(length)
        return groups

    def _own_batches(self, groups: list[list[int]]) -> list[list[int]]:
        """The asks of each engine that this replica runs."""
        dp = self.model.mesh.dp
        if self.model.mesh.numerics.layout_invariant:
            return _dealt(_packed(groups, self.config.generate.batch_size), dp)
        even_share = -(-sum(map(len, groups)) // dp.size)
        return [list(itertools.chain(*_dealt(list(_cut(groups, even_share)), dp)))]

    def _may_be_long(self, asks: Sequence[Ask]) -> bool:
        """Whether decoding may take enough passes to repay packing the weights."""
        limits = [ask.options.max_tokens or self.codec.context for ask in asks]
        rows = self.config.generate.batch_size * self.model.mesh.dp.size
        return max(*limits, sum(limits) // rows) >= PASSES_TO_REPAY_PACKING

    def _prepare(self, are_gathered: bool) -> None:
        mesh = self.model.mesh
        self._own_ranks = mesh.host_along(*REPLICA_AXES)
        if not are_gathered:
            self._in_step = mesh.host
        else:
            self._in_step = mesh.host_along(*REPLICA_AXES, "ep") if mesh.ep.size > 1 else Group()
        if self._cached is None:
            self._cached = uses_cache(self._replica, self.codec, self.config)
            self._replica.cache = SlotCache()
        if self._in_step.size > 1:  # what a dummy row decodes must have begun
            self._run_dummy(_Pass.PREFILL)

    def _decode(self, asks: list[Ask]) -> list[Answer]:
        engine = Engine(self._run, 1, self.config.generate, bool(self._cached))
        engine.add(done := [Completion(self.codec, *ask, streams=False) for ask in asks])
        try:
            while engine.load:
                engine.step()
        finally:
            self._replica.cache = SlotCache()
        return [_answer_of(completion) for completion in done]

    def _run(self, steps: list[Step]) -> list[list[list[Score]]]:
        (step,) = steps
        own = _Pass.DECODE if step.rows[0].start else _Pass.PREFILL
        while (wanted := self._agree_on(own)) != own:
            self._run_dummy(wanted)
        return gathered_scores(self._replica.run(step), self._own_ranks)

    def _agree_on(self, own: _Pass) -> _Pass:
        if self._in_step.size == 1:
            return own
        return _Pass(int(self._in_step.all_gather_stacked(torch.tensor([own])).max()))

    def _run_dummy(self, kind: _Pass) -> None:
        cache, self._replica.cache = self._replica.cache, self._dummy_cache
        self._replica.run(Step([dummy_row(self.codec, kind == _Pass.PREFILL)], 0, [], positions=2))
        self._replica.cache = cache


def _cut(groups: list[list[int]], most: int) -> Iterator[list[int]]:
    return (group[i : i + most] for group in groups for i in range(0, len(group), most))


def _packed(groups: list[list[int]], most: int) -> list[list[int]]:
    """Batches of consecutive groups. Only a group of more than `most` is split."""
    batches: list[list[int]] = [[]]
    for group in _cut(groups, most):
        if len(batches[-1]) + len(group) > most:
            batches.append([])
        batches[-1] += group
    return batches


def _dealt(parts: list[list[int]], dp: Group) -> list[list[int]]:
    """This replica's `parts`, when each goes to the replica that has the fewest asks so far."""
    loads, own = [(0, replica) for replica in range(dp.size)], []
    for part in parts:
        load, replica = loads[0]
        heapq.heapreplace(loads, (load + len(part), replica))
        if replica == dp.rank:
            own.append(part)
    return own


def _answer_of(completion: Completion) -> Answer:
    assert completion.ending is not None
    tokens = [score.token for score in completion.scores]
    log_probs = [score.logprob for score in completion.scores]
    return Answer(tokens, log_probs, completion.text, completion.ending)
