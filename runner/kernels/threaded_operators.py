"""Inside `reproducible_threads`, the number of threads for each PyTorch operator that code calls.

Under `threaded_operators()`, for large tensors:

    x * gate              all threads, forward and backward: no division changes a product
    F.linear(x, weight)   all threads, in each pass for which a trial has shown the same bits
    x.cumsum(1)           one thread, like all that isn't listed here
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.kernels.matmul import MATMULS
from runner.kernels.reproducible import tensors_among
from runner.kernels.threads import (
    GRAIN_ELEMENTS,
    SHORTEST_SIDE,
    all_threads,
    available_threads,
    backward_on_all_threads,
    form_of,
    one_thread,
    passes_trial,
    running_any_code,
)

# Operators by their names, without underscores around them. These give an element the same bits
# wherever it lies in a thread's share. So do their gradients, unless an input is broadcast.
ELEMENT_BY_ELEMENT = frozenset({
    "add", "iadd", "sub", "mul", "imul", "addcmul", "exp", "copy", "clone", "contiguous", "to",
    "float", "cat", "split", "chunk",
})  # fmt: skip
# These, like `MATMULS`, have sums inside, and need a trial. The second set gets one only along the
# last dimension: along another, a few columns at the end of a share could differ unseen.
NORMS = frozenset({"layer_norm", "native_layer_norm", "rms_norm", "fused_rms_norm"})
ALONG_A_DIMENSION = frozenset({"sum", "mean", "amax", "softmax", "log_softmax"})
# With fewer elements, switching takes longer than one thread needs for such an operator.
THREADED_ELEMENTS = 1 << 19


def threaded_operators() -> contextlib.AbstractContextManager[None]:
    """Enter it before `autocast`, so that it sees the fp32 operators which a CPU really runs."""
    return _from_one_thread() if available_threads() > 1 else contextlib.nullcontext()


@contextlib.contextmanager
def _from_one_thread() -> Iterator[None]:
    with running_any_code(), _ThreadedOperators():
        yield


class _ThreadedOperators(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():  # a user's graph must be what it is without this mode
            return func(*args, **kwargs or {})
        options, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in ELEMENT_BY_ELEMENT:
            first = args[0][0] if name == "cat" and args else next(iter(args), None)
            if isinstance(first, Tensor) and first.numel() >= THREADED_ELEMENTS:
                return _element_by_element(func, name, args, options)
        elif name in NORMS or name in ALONG_A_DIMENSION or func in MATMULS:
            inputs = tensors_among([*args, *options.values()])
            if _can_try(func, name, args, options, inputs):
                return _by_trial(func, args, options, inputs)
        return func(*args, **options)


def _element_by_element(func: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
    inputs = tensors_among([*args, *options.values()])
    # A vector loop may fuse a product into the sum that follows it, where the scalar loop doesn't.
    if "alpha" in options or any(x.is_complex() or not _is_dense(x) for x in inputs):
        return func(*args, **options)
    with all_threads():
        result = func(*args, **options)
    output, is_join = tensors_among([result])[0], name in ("cat", "split", "chunk")
    is_broadcast = any(x.requires_grad and x.shape != output.shape for x in inputs) and not is_join
    if not is_broadcast:  # after an operator that works in place, there are no nodes in between
        backward_on_all_threads(output, inputs)
    return result


def _by_trial(func: Any, args: Any, options: dict[str, Any], inputs: list[Tensor]) -> Any:
    call = func, tuple(options), *map(form_of, [*args, *options.values()])
    with all_threads() if passes_trial(_forward, *call) else one_thread():
        result = func(*args, **options)
    output = tensors_among([result])[0]
    backward_on_all_threads(output, inputs, lambda g: passes_trial(_backward, form_of(g), *call))
    return result


def _can_try(
    func: Any, name: str, args: Any, options: dict[str, Any], inputs: list[Tensor]
) -> bool:
    """Whether a trial is worth its time, would run the same kernel, and could see a difference."""
    if not any(x.numel() >= GRAIN_ELEMENTS for x in inputs) or not all(map(_is_dense, inputs)):
        return False
    values, floats = [*args, *options.values()], [x for x in inputs if x.is_floating_point()]
    dtypes = {x.dtype for x in floats} | {x for x in values if isinstance(x, torch.dtype)}
    has_lists = len(inputs) > sum(isinstance(x, Tensor) for x in values)
    if dtypes != {torch.float32} or has_lists or "out" in options:  # rounding hides a sum's order
        return False
    if name in ALONG_A_DIMENSION:
        dim = options.get("dim", args[1] if len(args) > 1 else None)
        return dim in (-1, inputs[0].dim() - 1) and inputs[0].is_contiguous()
    if func is F.scaled_dot_product_attention:
        has_dropout = any(args[4:5]) or options.get("dropout_p")
        if has_dropout or not torch.backends.cuda.flash_sdp_enabled():  # the CPU's kernel too
            return False
    sides = [min(x.shape[-2:]) for x in floats if x.dim() > 1]
    return name in NORMS or (len(sides) > 1 and min(sides) >= SHORTEST_SIDE)


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested


def _forward(func: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> list[Tensor]:
    """`func` of `values`, the last of which go by `keywords`."""
    count = len(values) - len(keywords)
    return tensors_among(
        [func(*values[:count], **dict(zip(keywords, values[count:], strict=True)))]
    )


def _backward(grad: Tensor, *call: Any) -> list[Tensor]:
    leaves = [x for x in tensors_among(call) if x.requires_grad]
    return list(torch.autograd.grad(_forward(*call)[0], leaves, grad))
