"""Using all of a CPU rank's threads, with the bits that one thread gives.

Threads divide a kernel's work by their number. That may cut a sum in two, or move an element into a
scalar remainder loop, and either changes the rounding. So inside `reproducible_threads` PyTorch has
one thread, whatever a model calls, and the work that takes the time asks for the others:

    with all_threads():           for what no division changes: integers, copies, IEEE 754's + and ×
    with threads_by_trial(...):   for a sum, if both ways give equal bits on these shapes

`threaded_operators.py` makes that choice for each of PyTorch's operators in a layer. Outside
`reproducible_threads`, none of this does anything.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

GRAIN_ELEMENTS = 1 << 15  # PyTorch gives no thread less of an element-wise kernel than this
# A trial costs several calls, which a shape that rarely returns, such as an expert's, won't repay.
# Where such shapes abound, ever more calls are asked for: one more after each so many trials.
CALLS_BEFORE_TRIAL, TRIALS_FOR_A_FURTHER_CALL = 2, 32
# Two orders of one sum often round alike by chance, so a trial must compare many. A library may
# treat a single row or column apart, so each side of a matmul must be long too.
FEWEST_RESULTS, SHORTEST_SIDE = 64, 16

# Runs a kernel on tensors of random numbers, which it may change, and returns all that it computes.
# It returns nothing if that couldn't show a difference.
Trial = Callable[..., Sequence[Tensor]]
Threads = contextlib.AbstractContextManager[None]


class Form(NamedTuple):
    """A tensor without its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    def random(self, generator: torch.Generator) -> Tensor:
        steps = zip(self.shape, self.strides, strict=True)
        values = torch.randn(
            1 + sum((size - 1) * step for size, step in steps), generator=generator
        )
        tensor = values.to(self.dtype).as_strided(self.shape, self.strides)
        return tensor.requires_grad_(self.requires_grad)


_available = 1
_known_hooks: object = None  # for saved tensors: any recomputation of theirs is `running_any_code`
_calls: Counter[Hashable] = Counter()
_verdicts: dict[Hashable, bool] = {}


@contextlib.contextmanager
def reproducible_threads() -> Iterator[None]:
    """Hold PyTorch's threads back for the functions below."""
    global _available
    _available = torch.get_num_threads()
    _calls.clear()
    _verdicts.clear()
    try:
        with _Using(1):
            yield
    finally:
        _available = 1


def available_threads() -> int:
    """How many `all_threads` has. It is 1 outside `reproducible_threads`, and for the compiler,
    whose graphs must not depend on it."""
    return 1 if _available == 1 or torch.compiler.is_compiling() else _available


def all_threads() -> Threads:
    return _Using(_available) if available_threads() > 1 else contextlib.nullcontext()


def one_thread() -> Threads:
    return _Using(1) if available_threads() > 1 else contextlib.nullcontext()


@contextlib.contextmanager
def running_any_code() -> Iterator[None]:
    """One thread, also if this is a recomputation that a node with all threads has asked for."""
    global _known_hooks
    before, _known_hooks = _known_hooks, _saving_hooks()
    try:
        with one_thread():
            yield
    finally:
        _known_hooks = before


def threads_by_trial(trial: Trial, *arguments: object) -> Threads:
    if available_threads() == 1:
        return contextlib.nullcontext()
    return _Using(_available if passes_trial(trial, *map(form_of, arguments)) else 1)


def form_of(x: object) -> Hashable:
    """All of an argument that a kernel's order of sums can depend on."""
    if isinstance(x, Tensor):
        return Form(x.shape, x.stride(), x.dtype, x.requires_grad)
    return tuple(x) if isinstance(x, list) else x


def passes_trial(trial: Trial, *forms: Hashable) -> bool:
    """Whether `trial` is known to have the same bits on all threads as on one, for such arguments.

    A library orders a sum by the shapes, the strides and the threads, and not by the values. So one
    trial on random numbers settles it for all later calls, and the answer changes only the speed.
    """
    if (verdict := _verdicts.get(key := (trial, forms))) is not None:
        return verdict
    sizes = [form.shape.numel() for form in forms if isinstance(form, Form)]
    if sum(sizes) < GRAIN_ELEMENTS or 0 in sizes:
        return False
    _calls[key] += 1
    if _calls[key] <= CALLS_BEFORE_TRIAL + len(_verdicts) // TRIALS_FOR_A_FURTHER_CALL:
        return False
    # A new thread has none of this one's modes and hooks, which would record the trial.
    with ThreadPoolExecutor(1) as apart:
        _verdicts[key] = apart.submit(_gives_same_bits, trial, forms).result()
    return _verdicts[key]


def backward_on_all_threads(
    output: Tensor, inputs: Iterable[Tensor], allows: Callable[[Tensor], bool] | None = None
) -> None:
    """Give all threads to the backward pass from `output` to `inputs`, if its gradient `allows`."""
    if available_threads() == 1 or output.grad_fn is None or _saving_hooks() != _known_hooks:
        return  # a user's own checkpoint would recompute inside such a node, on its threads
    count, index = _available, output.output_nr

    def decide(grads: Sequence[Tensor | None]) -> None:
        nonlocal count
        count = _available if allows and (grad := grads[index]) is not None and allows(grad) else 1

    if allows:
        output.grad_fn.register_prehook(decide)
    seen: set[Node | None] = {None, *(x.grad_fn for x in inputs)}
    waiting: list[Node | None] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:  # a leaf has none
            seen.add(node)
            node.register_prehook(lambda _: torch.set_num_threads(count))
            node.register_hook(lambda *_: torch.set_num_threads(1))
            waiting += [earlier for earlier, _ in node.next_functions]


def _saving_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _gives_same_bits(trial: Trial, forms: Sequence[Hashable]) -> bool:
    results = []
    for count in (1, _available):
        generator = torch.Generator().manual_seed(0)
        arguments = [x.random(generator) if isinstance(x, Form) else x for x in forms]
        with _Using(count):
            results.append(trial(*arguments))
    is_telling = min((result.numel() for result in results[0]), default=0) >= FEWEST_RESULTS
    return is_telling and all(map(torch.equal, *results))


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
