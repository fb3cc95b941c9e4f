"""Keeping exact what a layer's own code computes between a column- and a row-parallel layer.

There a tensor's shape depends on the tp size. A column-parallel layer marks its output as split.
`RegionGuard` sees each operation on a marked tensor, and marks its result in turn:

    self.up(x).relu()      passes: IEEE 754 fixes its bits
    self.up(x).sigmoid()   is padded, so that no element falls in the scalar remainder loop
    self.up(x).sum(-1)     is refused: it would add other features at each tp size
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from runner.distributed.numerics import LayerScope, Numerics
from runner.errors import InputError
from runner.exact.separate_uses import (
    broadcast_use,
    held_parameters,
    separate_use,
    shared_parameters,
    substituted,
)
from runner.kernels.reproducible import (
    map_tensors,
    padded,
    standalone,
    tensors_among,
    with_standalone_gradient,
)

HEADS = 1  # the split dimension of [batch, heads, sequence, head]

# Operations by their names, without underscores around them. These only move or cast elements.
MOVES = frozenset({
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "transpose", "permute",
    "movedim", "t", "squeeze", "unsqueeze", "split", "chunk", "unbind", "narrow", "getitem", "get",
    "cat", "concat", "stack", "flip", "roll", "pad", "contiguous", "clone", "detach", "to",
    "type_as", "float", "double", "half", "bfloat16", "type", "zeros_like", "ones_like",
    "empty_like", "full_like", "setitem",
})  # fmt: skip
# These take only a dtype and a device from their tensors, apart from the first `n`.
FOR_DTYPE_AFTER = {"to": 1, "type_as": 1, "new_zeros": 0, "new_ones": 0, "new_full": 0}
# IEEE 754 fixes the bits of these, forward and backward.
ROUNDED_ONCE = frozenset({
    "add", "iadd", "radd", "sub", "isub", "rsub", "mul", "imul", "rmul", "div", "truediv",
    "itruediv", "neg", "relu", "square",
})  # fmt: skip
# These treat each row alike, however many there are.
ROW_WISE = frozenset({"rms_norm", "layer_norm", "softmax", "log_softmax"})

_is_checked = ContextVar("is_checked", default=True)


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Around code that works slice by slice itself, and which `RegionGuard` should leave alone."""
    token = _is_checked.set(False)
    # Taking the guard off the stack saves a call in Python for every operation.
    is_on_top = isinstance(_get_current_function_mode(), RegionGuard)
    try:
        with _pop_mode_temporarily() if is_on_top else contextlib.nullcontext():
            yield
    finally:
        _is_checked.reset(token)


def mark_split(x: Tensor) -> Tensor:
    """Note that `x` holds this rank's share of some features."""
    vars(x)["is_split"] = True
    return x


def is_split(x: Tensor) -> bool:
    """Whether `x` is marked, or is a parameter that is used on this rank's share of features."""
    placement = vars(x).get("placement")
    return "is_split" in vars(x) or bool(
        placement and (placement.split or placement.grad_needs_tp_reduce)
    )


def is_outside_regions(x: Tensor) -> bool:
    """Within a slice no tensor is marked, though all are split."""
    return _is_checked.get() and not is_split(x)


class GuardedLayers(LayerScope):
    """For the `layers` of one stage."""

    def __init__(self, layers: Mapping[str, nn.Module], numerics: Numerics) -> None:
        self.shared, self.numerics = shared_parameters(layers.values()), numerics
        self._buffers = {name: _persistent_buffers(layer) for name, layer in layers.items()}

    @contextlib.contextmanager
    def around(self, name: str, layer: nn.Module, *, decoding: bool) -> Iterator[None]:
        # Skip the guard while generating: generated text need not be bit-exact.
        is_guarded = self.numerics.slices > 1 and not decoding
        held = held_parameters([layer]) if self.shared else []
        paths = self._buffers[name] if layer.training else []
        before = {path: ((buffer := layer.get_buffer(path)), buffer._version) for path in paths}
        with (
            substituted([(m, key, separate_use(p)) for m, key, p in held if p in self.shared]),
            RegionGuard(name, self.numerics) if is_guarded else contextlib.nullcontext(),
        ):
            yield
        for path, (buffer, version) in before.items():
            if layer.get_buffer(path) is not buffer or buffer._version != version:
                raise InputError(
                    f"train.exact: layer {name} changes its buffer {path} in the forward "
                    "pass, as a BatchNorm does, so its value would depend on parallel.dp. Use a "
                    "layer without running statistics, such as a LayerNorm or a GroupNorm"
                )

    def output(self, x: Tensor) -> Tensor:
        """Laid out in memory as between pipeline stages, and its gradient too."""
        return with_standalone_gradient(standalone(x)) if x.requires_grad else standalone(x)


class RegionGuard(TorchFunctionMode):
    """Active while the layer called `name` runs."""

    def __init__(self, name: str, numerics: Numerics) -> None:
        super().__init__()
        self.name, self.numerics = name, numerics

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        inputs = tensors_among([*args, *options.values()]) if _is_checked.get() else []
        name = getattr(func, "__name__", "").strip("_")
        if not any(map(is_split, inputs[: FOR_DTYPE_AFTER.get(name)])):
            return func(*args, **options)
        result = self._call(func, name, args, options, inputs)
        for output in tensors_among([args[0] if name == "setitem" else result]):
            mark_split(output)
            if not torch.is_grad_enabled() and any(x.grad_fn is not None for x in inputs):
                raise self._refusal("passes split features to an autograd function of its own")
        return result

    def _call(self, func: Any, name: str, args: Any, options: Any, inputs: list[Tensor]) -> Any:
        if name in MOVES or (func is F.dropout and not (options["p"] and options["training"])):
            return func(*args, **options)
        is_between_heads = name == "matmul" and all(map(is_split, inputs))
        if is_between_heads or func is F.scaled_dot_product_attention:
            return self._by_heads(func, name, args, options, inputs)
        if name in ROW_WISE and _is_within_heads(name, args, options, inputs):
            return with_standalone_gradient(func(args[0].contiguous(), *args[1:], **options))
        if name == "repeat_interleave" and len(inputs) == 1 and args[0].dim() == 4:
            return _repeat_interleave(*args, **options)
        if name in ROUNDED_ONCE or _is_element_wise(name):
            return self._element_wise(func, name, args, options, inputs)
        result = func(*args, **options)
        if any(output.is_floating_point() for output in tensors_among([result])):
            raise self._refusal(f"calls {name} on a tensor that is split over the tp ranks")
        return result

    def _by_heads(self, func: Any, name: str, args: Any, options: Any, inputs: list[Tensor]) -> Any:
        slices = self.numerics.slices // self.numerics.mesh.tp.size
        for x in filter(is_split, inputs):
            if x.dim() != 4 or x.size(HEADS) % slices:
                raise self._refusal(
                    f"calls {name} on split features of shape {list(x.shape)}, rather than [batch, "
                    "heads, sequence, features] with heads that divide by train.exact_max_tp"
                )

        def on_slice(*own: Any) -> Any:
            return func(*own[: len(args)], **dict(zip(options, own[len(args) :], strict=True)))

        return self.numerics.map_slices(on_slice, *args, *options.values())

    def _element_wise(
        self, func: Any, name: str, args: Any, options: Any, inputs: list[Tensor]
    ) -> Any:
        shape = torch.broadcast_shapes(*(x.shape for x in inputs))

        def expanded(x: Tensor) -> Tensor:
            if x.shape == shape or not (x.requires_grad and torch.is_grad_enabled()):
                return x
            if not isinstance(x, nn.Parameter):  # its gradient would be a sum in floating point
                raise self._refusal(f"broadcasts a computed tensor in {name}, among split features")
            return broadcast_use(x, shape, self.numerics.mesh.tp.size)

        args, options = map_tensors(expanded, args, options)
        if name in ROUNDED_ONCE and not options:
            return func(*args)
        in_place = options.get("inplace") or func.__name__ in (f"{name}_", "__ipow__")
        if not in_place:
            return padded(func, *args, **options)
        return args[0].copy_(padded(lambda x, *rest: func(x.clone(), *rest, **options), *args))

    def _refusal(self, what: str) -> InputError:
        return InputError(
            f"train.exact: layer {self.name} {what}, so its bits could depend on parallel.tp. "
            "Set train.exact_max_tp=1, or use the operations that docs/exact.md lists"
        )


def _is_within_heads(name: str, args: Any, options: Any, inputs: list[Tensor]) -> bool:
    """Whether a `ROW_WISE` operation has no weight, and takes rows that each lie in one head."""
    x, over = inputs[0], options.get("dim", args[1] if len(args) > 1 else None)
    over_last = over in (-1, x.dim() - 1) if "softmax" in name else len(over or ()) == 1
    return x.dim() >= 4 and over_last and not any(weight.requires_grad for weight in inputs[1:])


def _repeat_interleave(x: Tensor, repeats: int, dim: int) -> Tensor:
    """Autograd adds these copies' gradients one by one, in an order that no shape changes."""
    dim %= x.dim()
    return torch.stack([x] * repeats, dim + 1).flatten(dim, dim + 1)


@functools.cache
def _is_element_wise(name: str) -> bool:
    if name in ("max", "min", "rrelu"):  # tagged as such, but they may reduce, or draw numbers
        return False
    operator = getattr(
        torch.ops.aten, {"rdiv": "div", "rpow": "pow", "ipow": "pow"}.get(name, name), None
    )
    overloads = [getattr(operator, overload) for overload in getattr(operator, "overloads", list)()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _persistent_buffers(layer: nn.Module) -> list[str]:
    saved = layer.state_dict(keep_vars=True)
    return [path for path, _ in layer.named_buffers() if path in saved]
