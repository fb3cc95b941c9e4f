"""Measuring a call in a process of its own, so that its memory is its own too. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_fresh_process(function: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """The function's result, and the process's peak memory in MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, arguments).result()


def _measured(function: Callable[..., float], arguments: tuple[Any, ...]) -> tuple[float, float]:
    result = function(*arguments)
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(peak) / 1024
