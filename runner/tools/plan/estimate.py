"""What training would take on a layout: memory, traffic and time.

Each layer's measured usage is added up over the real pipeline schedule (`Flow`, `passes_of`). The
cluster's speeds then turn FLOPs and bytes into seconds.
"""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from runner.config.batches import Cut, micro_batch
from runner.config.plan import USABLE_MEMORY
from runner.config.schema import Config
from runner.config.timeline import phase_configs
from runner.errors import InputError
from runner.nn.head import chunk_tokens
from runner.nn.layer import UnsupportedLayoutError, refuse_unsupported
from runner.pipeline.partition import partition
from runner.pipeline.schedule import pipeline_schedule
from runner.tokenizers.tokenizer import Tokenizer
from runner.tools.plan.model_profile import Cuts, ModelProfile, Numbers
from runner.tools.plan.state import OptimizerUsage, StateBytes, state_of
from runner.tools.plan.tracing import Usage

# About what an H100 reaches on a transformer's layers.
TFLOPS = {"fp32": 40, "tf32": 200, "bf16": 500, "fp16": 500}
# A micro-batch's fixed cost (reading weights, accumulating gradients), in tokens' worth of compute.
OVERHEAD_TOKENS = 512
LATENCY_S = 20e-6  # of each blocking collective or p2p transfer
# The largest fraction of the data-parallel communication that overlaps with compute.
OVERLAP = 0.75
# The gradients that a layer's backward pass holds at once, relative to what the layer saved.
GRADIENT_SHARE = 0.5
# Under cp, attention's backward holds the gathered keys and values, their gradients, and two
# copies of those in the order of the reduce-scatter.
GATHERED_COPIES = 4
# For each logit of a chunk of the loss: itself and, unless the loss is compiled, its fp32 copy.
LOGIT_BYTES, COMPILED_LOGIT_BYTES = 6, 2
GIB = 1 << 30
AXES = ("tp", "pp", "dp", "ep", "cp")  # the order of the rows in arrays of traffic


def usable_bytes(config: Config) -> float:
    return config.plan.memory_gib * GIB * USABLE_MEMORY


def tflops(config: Config) -> float:
    name = config.precision.name
    return (
        config.plan.tflops or TFLOPS["tf32" if name == "fp32" and config.precision.tf32 else name]
    )


def bytes_per_second(config: Config) -> Numbers:
    """For the group of each of `AXES`. One that leaves a node goes at the network's speed."""
    plan, layout = config.plan, config.parallel
    spans = np.array([layout.stride(axis) * layout.size(axis) for axis in AXES])
    inside = (plan.devices_per_node % spans == 0) | (plan.devices <= plan.devices_per_node)
    return 1e9 * np.where(inside, plan.node_gb_per_s, plan.network_gb_per_s)


def waiting(sending: Numbers, computing: Numbers) -> Numbers:
    """Exposed communication time per rank. `sending` is in seconds, [`AXES`, ranks]."""
    dp = sending[AXES.index("dp")]
    lost: Numbers = sending.sum(0) - np.minimum(OVERLAP * dp, computing)
    return lost


class Flow:
    """A step's schedule on `ranks` pp ranks. `bubble` is the share for which a rank is idle."""

    def __init__(self, ranks: int, stages: int, micros: int) -> None:
        # Once the pipeline is full, each further round of micro-batches repeats the one before.
        few = min(micros, ranks if stages == ranks else 2 * ranks + micros % ranks)
        self.ranks, self.in_flight = ranks, _in_flight(ranks, stages, few)
        passes = 2 * stages // ranks  # of one micro-batch on one rank
        ticks = len(self.in_flight) + passes * (micros - few)
        self.bubble = 1 - passes * micros / ticks

    def peak(self, sizes: Numbers) -> Numbers:
        """The most that each rank holds at once, if a stage keeps `sizes` for each micro-batch."""
        held = (self.in_flight * sizes).reshape(len(self.in_flight), -1, self.ranks)
        most: Numbers = held.sum(1).max(0)
        return most


@dataclass(frozen=True)
class Passes:
    """For each pipeline rank: bytes at their peak, and what one micro-batch sends and costs."""

    activations: Numbers
    outputs: Numbers  # of stages, kept until their backward pass
    working: Numbers  # for each layer: what its backward pass adds, less what later layers freed
    tp: Numbers
    pp: Numbers
    ep: Numbers
    cp: Numbers
    exchanges: Numbers
    flops: Numbers


def passes_of(
    usages: Numbers, flops: Numbers, cuts: Cuts, flow: Flow, recompute: bool | str
) -> Passes:
    """From each layer's `usages` and the `flops` of its forward pass."""
    layers, starts = Usage(*usages.T), np.array(cuts[:-1])

    def by_rank(stages: Numbers) -> Numbers:
        return stages.reshape(-1, flow.ranks)

    def total(values: Numbers | float) -> Numbers:
        summed: Numbers = by_rank(np.add.reduceat(values, starts)).sum(0)
        return summed

    redone = np.arange(len(usages)) < (len(usages) - 1 if recompute else 0)  # never the head
    again = redone & (recompute is True)  # its matmuls and collectives run a second time
    forwards = np.where(again, 2, 1)
    own = np.where(redone, layers.inputs + np.where(again, 0, layers.expensive), layers.saved)
    shared = np.where(redone, layers.inputs_handed_on, layers.saved_and_handed_on)
    saved = np.add.reduceat(own, starts) + np.maximum.reduceat(shared, starts)

    boundaries = np.asarray(layers.outputs)[starts[1:] - 1]
    sent, received = np.append(boundaries, 0), np.append(0, boundaries)
    freed = np.concatenate(
        [own[a:b][::-1].cumsum()[::-1] - own[a:b] for a, b in itertools.pairwise(cuts)]
    )
    working = GRADIENT_SHARE * layers.saved + np.where(redone, np.maximum(layers.saved - own, 0), 0)
    return Passes(
        activations=flow.peak(saved),
        outputs=flow.peak(sent),
        working=working + GATHERED_COPIES * layers.cp_gathered - freed,
        tp=total(layers.tp_forward * forwards + layers.tp_backward),
        pp=by_rank(sent + received).sum(0),  # what it received goes back as a gradient
        ep=total(layers.ep_forward * forwards + layers.ep_backward),
        cp=total(layers.cp_sent * (forwards + 2)),  # backward gathers again, and reduce-scatters
        exchanges=total(layers.exchanges) + by_rank(np.sign(sent) + np.sign(received)).sum(0),
        flops=total(flops * (forwards + 2)),
    )


@functools.lru_cache(maxsize=256)
def _in_flight(ranks: int, stages: int, micros: int) -> Numbers:
    """[ticks, stages]: the micro-batches between forward and backward."""
    ticks = pipeline_schedule(ranks, stages, micros, True)
    changes = np.zeros((len(ticks), stages))
    for change, tick in zip(changes, ticks, strict=True):
        for action in filter(None, tick):
            change[action.stage] = -1 if action.backward else 1
    return changes.cumsum(0)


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
        micros = Cut(config.train.global_batch, size, layout.dp).fullest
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
