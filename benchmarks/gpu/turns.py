"""Timing and profiling a training loop in a worker. Lockstep and its peer share this code."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks.gpu import machine, workers

WARM_UP_STEPS, TIMED_STEPS = 2, 3
TOP_KERNELS = 25

Steps = Generator[None, None, dict[str, Any]]  # yields where the loop takes a step


def turns(
    facts: dict[str, Any], tokens_per_step: int, release: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """The loop takes one step after each yield. Between turns this waits for the next request.

    While it waits, the other entrant has the GPU, and the memory that `release` gives up too.
    """
    yield from itertools.repeat(None, WARM_UP_STEPS)
    message = facts
    while True:
        release()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        request = workers.report(message)
        yield  # this step allocates the memory again
        torch.cuda.synchronize()
        message = yield from _timed(tokens_per_step) if request == "time" else _profiled()


def _timed(tokens_per_step: int) -> Steps:
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield from itertools.repeat(None, TIMED_STEPS)
    torch.cuda.synchronize()
    step_s = (time.perf_counter() - started) / TIMED_STEPS
    return {
        "step_s": step_s,
        "tokens_per_s": tokens_per_step / step_s,
        "peak_memory_mib": torch.cuda.max_memory_allocated() / 2**20,
    }


def _profiled() -> Steps:
    """The kernels of one step, by their time. Without a real GPU, the host's operators."""
    real = machine.has_kernels()
    activity = ProfilerActivity.CUDA if real else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        yield
        torch.cuda.synchronize()
    device = DeviceType.CUDA if real else DeviceType.CPU
    calls, seconds = Counter[str](), Counter[str]()
    for event in profiler.events():
        if event.device_type == device and not event.is_user_annotation:
            calls[event.name] += 1
            own_us = event.time_range.elapsed_us() if real else event.self_cpu_time_total
            seconds[event.name] += own_us / 1e6
    if not (total := seconds.total()):
        raise RuntimeError("the profiler saw no kernel; it needs CUPTI, and permission to use it")
    top = [
        {"name": name, "calls": calls[name], "share": spent / total}
        for name, spent in seconds.most_common(TOP_KERNELS)
    ]
    return {"kernels_s": total, "launches": calls.total(), "top": top}
