"""A plan as text: the layouts in order, each with its best settings."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich.console import Console
from rich.table import Column, Table

from runner.assembly import get_model
from runner.config import keys
from runner.config.plan import USABLE_MEMORY
from runner.config.request import Request
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.job.automatic import with_planned_choices
from runner.job.prepare import Job
from runner.tools.plan.estimate import (
    GIB,
    LATENCY_S,
    OVERHEAD_TOKENS,
    OVERLAP,
    Estimate,
    estimates,
    tflops,
    usable_bytes,
)
from runner.tools.plan.layouts import held_keys, legal_configs, overrides
from runner.tools.plan.state import OptimizerUsage
from runner.train.optimizer import match_groups

WIDTH = 100
UNITS = {"GiB": GIB, "MiB": 1 << 20, "KiB": 1 << 10}


def plan_report(request: Request, job: Job) -> str:
    """The plan for `request`. `job` is that request, prepared for one device."""
    request = request.replace({"model": job.config.model})
    request = replace(request, config=with_planned_choices(request.config))
    if groups := job.config.optim.groups:
        match_groups(groups, get_model(job.config, Mesh(job.config.parallel, device="meta")).names)
    optimizer = OptimizerUsage.of(job.config.optim)
    if not (plan := _ranked(estimates(legal_configs(request), job.tokenizer, optimizer))):
        raise InputError(
            f"every layout on plan.devices={request.config.plan.devices} has more pipeline stages "
            "than the model has layers; try fewer devices, or a larger train.global_batch"
        )
    return _text(request, plan)


def _text(request: Request, plan: Sequence[Estimate]) -> str:
    shown = plan[: request.config.plan.top]
    paragraphs = [
        "\n".join(_summary(request, plan)),
        _table(shown),
        "\n".join(_overrides(request, shown)),
        _state_in_bytes(plan[0]),
        _method(request),
    ]
    if not _fits(plan[0]):
        paragraphs.append("\n".join(_advice(request, plan[0])))
    return "\n\n".join(paragraphs)


def _ranked(estimates: Iterable[Estimate]) -> list[Estimate]:
    """One for each size of the mesh: those that fit by their time, then the rest by memory."""
    best: dict[tuple[int, ...], Estimate] = {}
    for estimate in sorted(estimates, key=_merit):
        best.setdefault(tuple(estimate.config.parallel.axes.values()), estimate)
    return list(best.values())


def _fits(estimate: Estimate) -> bool:
    return sum(estimate.memory) <= usable_bytes(estimate.config)


def _merit(estimate: Estimate) -> tuple[bool, float]:
    """The sort key. The sort is stable, so ties go to the simplest settings, which come first."""
    return (False, estimate.seconds) if _fits(estimate) else (True, sum(estimate.memory))


def _summary(request: Request, plan: Sequence[Estimate]) -> Iterator[str]:
    config = request.config
    yield (
        f"{config.model.name} with {plan[0].parameters:,} parameters, in {config.precision.name}, "
        f"on batches of {config.train.global_batch:,} × {config.data.seq_len:,} tokens."
    )
    if config.data.phases:
        yield "Memory is that of the phase that needs the most; traffic and time are the first's."
    more = f" plan.top={len(plan)} shows them all." if len(plan) > config.plan.top else ""
    yield (
        f"Legal layouts on {config.plan.devices:,} × {config.plan.memory_gib:g} GiB: {len(plan)}, "
        f"of which {sum(map(_fits, plan))} fit.{more}"
    )
    if held := held_keys(request):
        yield f"Held as typed: {' '.join(keys.spell(key, value) for key, value in held.items())}"


def _table(shown: Sequence[Estimate]) -> str:
    axes = max(([*estimate.config.parallel.grid] for estimate in shown), key=len)
    axes += ["ep"] if shown[0].config.model.moe.experts else []
    memory_name, memory_unit = _unit(min(sum(estimate.memory) for estimate in shown))
    sent_name, sent_unit = _unit(max(max(estimate.traffic) for estimate in shown))
    parts = ["weights", "grads", "optim", "EMA", "activ.~", "buffers~", "total~"]
    titles = ["", *axes, *parts, "bubble", *(f"{axis}~" for axis in axes), "s/step~", ""]
    table = Table(*(Column(title, justify="right") for title in titles), box=None, pad_edge=False)
    for number, estimate in enumerate(shown, 1):
        table.add_row(
            f"{number}.",
            *(str(getattr(estimate.config.parallel, axis)) for axis in axes),
            *(f"{size / memory_unit:.1f}" for size in (*estimate.memory, sum(estimate.memory))),
            f"{estimate.bubble:.1%}",
            *(f"{getattr(estimate.traffic, axis) / sent_unit:.1f}" for axis in axes),
            f"{estimate.seconds:.3g}",
            "" if _fits(estimate) else "too big",
        )
    Console(file=(text := io.StringIO()), width=4 * WIDTH, color_system=None).print(table)
    heading = f"Memory is in {memory_name} on the fullest rank, and traffic in {sent_name} a step."
    return "\n".join([heading, *map(str.rstrip, text.getvalue().splitlines())])


def _overrides(request: Request, shown: Sequence[Estimate]) -> Iterator[str]:
    yield "To train on one, put these in place of task=plan and its keys:"
    width = len(str(len(shown)))
    for number, estimate in enumerate(shown, 1):
        yield f"{number:{width}}. {' '.join(overrides(estimate.config, request.config))}"


def _state_in_bytes(first: Estimate) -> str:
    memory = first.memory
    return _filled(
        f"In layout 1, rank {first.rank} is the fullest. It holds exactly {memory.weights:,} bytes "
        f"of weights, {memory.gradients:,} of gradients, {memory.optimizer:,} of optimizer state "
        f"and {memory.ema:,} of EMA, and saves about {memory.activations:,} for backward."
    )


def _method(request: Request) -> str:
    config, plan = request.config, request.config.plan
    devices = "CPUs" if config.device == "cpu" else "GPUs (device=cpu plans for CPUs)"
    return _filled(
        f"Figures marked ~ are estimates, for {devices}; the bubble takes all stages as equally "
        f"long. Each layout has its quickest settings that fit in {USABLE_MEMORY:.0%} of the "
        "memory. The time is for comparing layouts: the slowest stage's matmuls at "
        f"{tflops(config):g} TFLOP/s, with {OVERHEAD_TOKENS} tokens' worth of overhead a "
        f"micro-batch, plus the bubble, plus the traffic at {plan.node_gb_per_s:g} GB/s within a "
        f"node of {plan.devices_per_node} devices and {plan.network_gb_per_s:g} GB/s between "
        f"nodes, and {LATENCY_S * 1e6:g} µs an exchange. Up to {OVERLAP:.0%} of dp's traffic "
        "overlaps with compute."
    )


def _advice(request: Request, smallest: Estimate) -> Iterator[str]:
    config, memory = request.config, smallest.memory
    need, room = sum(memory), usable_bytes(config)
    name, unit = _unit(room)
    yield (
        f"No layout fits: the smallest needs {need / unit:.1f} {name} a rank, and "
        f"{room / unit:.1f} can be used. What would help:"
    )
    if held := held_keys(request):
        yield f"  - leaving out {', '.join(key.removesuffix('.name') for key in held)}"
    devices = config.plan.devices * 2 ** math.ceil(math.log2(need / room))
    yield f"  - more devices: try plan.devices={devices}"
    yield f"  - larger ones: plan.memory_gib={math.ceil(10 * need / USABLE_MEMORY / GIB) / 10:g}"
    if 4 * (memory.activations + memory.buffers) > need:
        half = "precision=bf16, or " if config.precision.name == "fp32" else ""
        yield f"  - fewer activations: {half}a shorter data.seq_len"
    if 4 * (memory.gradients + memory.optimizer + memory.ema) > need:
        no_ema = "ema.decay=null, or " if memory.ema else ""
        yield f"  - less state: {no_ema}train.freeze on some of the layers"


def _unit(size: float) -> tuple[str, int]:
    """The largest unit in which `size` has two digits."""
    return next((unit for unit in UNITS.items() if size >= 10 * unit[1]), ("KiB", UNITS["KiB"]))


def _filled(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False)
