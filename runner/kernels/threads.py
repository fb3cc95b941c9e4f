"""Using all of a CPU rank's threads, with the bits that one thread gives.

Threads divide a kernel's work by their number. That may cut a sum in two, or move an element into a
scalar remainder loop, and either changes the rounding. So inside `reproducible_threads` PyTorch has
one thread, whatever a model calls, and the kernels that take the time ask for the others:

    with all_threads():           for what no division changes: integers, copies, IEEE 754's + and ×
    with threads_by_trial(...):   for a sum, if both ways give equal bits on these shapes
    backward_on_same_threads(...) gives the backward pass of PyTorch's own operators the same number

Outside `reproducible_threads`, none of these does anything.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.autograd.graph import Node

GRAIN_ELEMENTS = 1 << 15  # PyTorch gives no thread less of an element-wise kernel than this
# A trial costs several calls, which a shape that rarely returns, such as an expert's, won't repay.
CALLS_BEFORE_TRIAL = 2

# Runs a kernel on tensors of random numbers, which it may change, and returns all that it computes.
Trial = Callable[..., Sequence[Tensor]]
Threads = contextlib.AbstractContextManager[None]

_available = 1
_calls: Counter[Hashable] = Counter()
_has_same_bits: dict[Hashable, bool] = {}


@contextlib.contextmanager
def reproducible_threads() -> Iterator[None]:
    """Hold PyTorch's threads back for the functions below."""
    global _available
    _available = torch.get_num_threads()
    try:
        with _Using(1):
            yield
    finally:
        _available = 1


def available_threads() -> int:
    """How many `all_threads` has. It is 1 outside `reproducible_threads`."""
    return _available


def all_threads() -> Threads:
    return _Using(_available) if _available > 1 else contextlib.nullcontext()


def one_thread() -> Threads:
    """For unknown code that may be called from inside `all_threads`, as a recomputation is."""
    return _Using(1) if _available > 1 else contextlib.nullcontext()


def threads_by_trial(trial: Trial, *tensors: Tensor | None, **options: Hashable) -> Threads:
    """All threads if `trial(*tensors, **options)` has the same bits on them, and otherwise one.

    A library orders a sum by the shapes, the strides and the threads, and not by the values. So one
    trial on random numbers settles it for all later calls, and the answer changes only the speed.
    """
    if _available == 1:
        return contextlib.nullcontext()
    sizes = [x.numel() for x in tensors if x is not None]
    if sum(sizes) < GRAIN_ELEMENTS or 0 in sizes:
        return _Using(1)
    forms = (None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors)
    key = trial, _available, *forms, *options.items()
    if key not in _has_same_bits:
        _calls[key] += 1
        if _calls[key] <= CALLS_BEFORE_TRIAL:
            return _Using(1)
        # A new thread has none of this one's modes and hooks, which would record the trial.
        with ThreadPoolExecutor(1) as apart:
            run = functools.partial(trial, **options)
            _has_same_bits[key] = apart.submit(_gives_same_bits, run, tensors).result()
    return _Using(_available if _has_same_bits[key] else 1)


def backward_on_same_threads(output: Tensor, inputs: Iterable[Tensor | None]) -> Tensor:
    """`output`, whose backward pass up to `inputs` will have as many threads as PyTorch has now."""
    if _available == 1 or (count := torch.get_num_threads()) == 1:
        return output
    seen: set[Node | None] = {None, *(x.grad_fn for x in inputs if x is not None)}
    waiting: list[Node | None] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:  # a leaf has none
            seen.add(node)
            node.register_prehook(lambda _: torch.set_num_threads(count))
            node.register_hook(lambda *_: torch.set_num_threads(1))
            waiting += [earlier for earlier, _ in node.next_functions]
    return output


def _gives_same_bits(trial: Trial, tensors: Sequence[Tensor | None]) -> bool:
    results = []
    for count in (1, _available):
        generator = torch.Generator().manual_seed(0)
        with _Using(count):
            results.append(trial(*(x if x is None else _random(x, generator) for x in tensors)))
    return all(map(torch.equal, *results))


def _random(like: Tensor, generator: torch.Generator) -> Tensor:
    """With the shape and the strides of `like`. A mask of booleans stays as it is."""
    if not like.is_floating_point():
        return like
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    values = torch.randn(span, generator=generator).to(like.dtype)
    return values.as_strided(like.shape, like.stride())


class _Using:
    """A context with `count` threads. It is a class, as a generator's would take longer."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __enter__(self) -> None:
        self.before = torch.get_num_threads()
        if self.count != self.before:
            torch.set_num_threads(self.count)

    def __exit__(self, *_: object) -> None:
        if self.count != self.before:
            torch.set_num_threads(self.before)
