"""What training would take on a layout: memory, traffic and time."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from runner.config.batches import micro_batch
from runner.config.schema import Config
from runner.config.timeline import phase_configs
from runner.errors import InputError
from runner.nn.head import chunk_tokens
from runner.nn.layer import UnsupportedLayoutError, refuse_unsupported
from runner.pipeline.partition import partition
from runner.tokenizers.tokenizer import Tokenizer
from runner.tools.plan.flow import Flow, Passes, passes_of
from runner.tools.plan.hardware import LATENCY_S, OVERHEAD_TOKENS, bytes_per_second, tflops, waiting
from runner.tools.plan.model_profile import Cuts, ModelProfile, Numbers
from runner.tools.plan.state import OptimizerUsage, StateBytes, state_of

# For each logit of a chunk of the loss: itself and, unless the loss is compiled, its fp32 copy.
LOGIT_BYTES, COMPILED_LOGIT_BYTES = 6, 2


class Memory(NamedTuple):
    """Bytes on one rank. The last two are estimates."""

    weights: int
    gradients: int
    optimizer: int
    ema: int
    activations: int
    buffers: int


class Traffic(NamedTuple):
    """The most bytes that any rank sends in a step, for each kind of parallelism."""

    tp: float
    pp: float
    dp: float
    ep: float
    cp: float


@dataclass(frozen=True)
class Estimate:
    config: Config
    parameters: int  # of the whole model
    rank: int  # the rank that needs the most memory, which `memory` describes
    memory: Memory
    traffic: Traffic
    bubble: float
    seconds: float  # of a step


def estimates(
    configs: Iterable[Config], tokenizer: Tokenizer, optimizer: OptimizerUsage
) -> Iterator[Estimate]:
    """Estimate each of `configs`, which may differ only in `layouts.CHOSEN_KEYS`.

    A layout that a layer doesn't support is left out, as is one with more stages than layers. With
    `data.phases`, memory is that of the phase that needs the most, and the rest is the first's.
    """
    cuts: dict[tuple[int, int | None], Cuts] = {}
    profiles: dict[Hashable, ModelProfile] = {}

    def profile(config: Config) -> ModelProfile:
        layout = config.parallel
        share = layout.tp, layout.cp, layout.ep, layout.sequence_parallel, config.data.seq_len
        if share not in profiles:
            profiles[share] = ModelProfile(config, tokenizer)
        return profiles[share]

    refusal, any_estimated = None, False
    for layout, (first, *others) in itertools.groupby(configs, lambda config: config.parallel):
        try:
            if (stages := (layout.stages, layout.split_rank)) not in cuts:
                cuts[stages] = _cuts(profile(first), first)
            if not cuts[stages]:
                continue
            shared = [_Layout(p, profile(p), cuts[stages], optimizer) for p in phase_configs(first)]
        except UnsupportedLayoutError as error:
            refusal = error
            continue
        any_estimated = True
        for config in (first, *others):
            by_phase = list(map(_Layout.estimate, shared, phase_configs(config)))
            worst = max(by_phase, key=lambda estimate: sum(estimate.memory))
            yield replace(by_phase[0], config=config, rank=worst.rank, memory=worst.memory)
    if refusal and not any_estimated:
        raise refusal


def _cuts(profile: ModelProfile, config: Config) -> Cuts:
    refuse_unsupported(profile.layers, config.parallel)
    with contextlib.suppress(InputError):
        stages = partition(profile.layers, config.parallel, config.data.seq_len)
        return tuple(itertools.accumulate(map(len, stages), initial=0))
    return ()


class _Layout:
    """What the configs with the same `parallel.*` keys have in common. Arrays are by pp rank."""

    def __init__(
        self, config: Config, profile: ModelProfile, cuts: Cuts, optimizer: OptimizerUsage
    ) -> None:
        self.config, self.profile, self.cuts, self.optimizer = config, profile, cuts, optimizer
        self.layout = layout = config.parallel
        self.tokens = config.data.seq_len / layout.cp  # of one sequence, on one rank
        self.stages = profile.stages(cuts, layout.pp)
        self.speeds = bytes_per_second(config)[:, None]
        self.states: dict[tuple[str, bool], StateBytes] = {}
        self.passes = functools.cache(self._passes)

    def estimate(self, config: Config) -> Estimate:
        layout, size = self.layout, micro_batch(config)
        micros = config.train.global_batch // (layout.dp * size)
        passes, bubble = self.passes(size, micros, config.train.recompute)
        if (engine := (config.ddp.name, config.optim.zero)) not in self.states:
            self.states[engine] = state_of(config, self.stages, self.optimizer)
        state = self.states[engine]
        none = np.zeros(layout.pp)
        once = np.array([state.sent_for_tp, state.sent_for_ties, state.sent_each_step, none, none])

        resident = state.weights, state.gradients, state.optimizer, state.ema
        memory = np.array([*resident, passes.activations, self._buffers(state, passes, size)])
        pp_rank = int(memory.sum(0).argmax())

        each_micro = np.array(
            [passes.tp, passes.pp, state.sent_each_micro_batch, passes.ep, passes.cp]
        )
        computing = passes.flops / (1e12 * tflops(config)) + passes.exchanges * LATENCY_S
        slowest = (computing + waiting(each_micro / self.speeds, computing)).max()
        finishing = waiting(once / self.speeds, computing * 2 / 3).max()  # the last backward pass
        return Estimate(
            config,
            parameters=self.profile.parameters,
            rank=layout.rank_at(tp=layout.tp - 1, pp=pp_rank),
            memory=Memory(*map(round, memory[:, pp_rank].tolist())),
            traffic=Traffic(*(micros * each_micro + once).max(1).tolist()),
            bubble=bubble,
            seconds=float(micros * slowest / (1 - bubble) + finishing),
        )

    def _passes(self, size: int, micros: int, recompute: bool | str) -> tuple[Passes, float]:
        flow = Flow(self.layout.pp, self.layout.stages, micros)
        tokens = size * self.tokens + OVERHEAD_TOKENS
        flops = 2 * self.profile.costs * tokens / self.layout.tp
        usages = self.profile.usages(size, self.cuts)
        return passes_of(usages, flops, self.cuts, flow, recompute), flow.bubble

    def _buffers(self, state: StateBytes, passes: Passes, size: int) -> Numbers:
        """Transient memory, in the optimizer's step or at the layer whose backward needs most."""
        by_layer = passes.working + state.gathered
        by_layer[-1] = state.gathered[-1] + self._logits(size)
        by_stage = np.maximum.reduceat(by_layer, self.cuts[:-1])
        most: Numbers = by_stage.reshape(-1, self.layout.pp).max(0)
        updating = state.updating - passes.activations  # which are free by the optimizer's step
        return state.buffers + np.maximum(passes.outputs + most, updating)

    def _logits(self, size: int) -> float:
        vocabulary, tp = self.config.model.vocabulary, self.layout.tp
        tokens = min(size * self.tokens, chunk_tokens(vocabulary, tp, self.profile.device_type))
        each = COMPILED_LOGIT_BYTES if self.config.train.compile is True else LOGIT_BYTES
        return each * tokens * vocabulary / tp
