"""Keeping exact what a model computes between a column-parallel and a row-parallel layer.

There a tensor's shape depends on the tp size. `RegionGuard` sees each operation on such a tensor,
and lets it pass, makes it exact, or refuses it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.exact.regions import HEADS, by_slices, is_checked, is_split, mark_split
from runner.exact.slices import with_standalone_gradient
from runner.exact.uses import broadcast_use

# A CPU kernel rounds differently in its scalar remainder loop. No vector is longer than this.
VECTOR_ELEMENTS = 128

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


def padded(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """An element-wise `function`, with every element in the vector loop, forward and backward."""
    shape = torch.broadcast_shapes(*(x.shape for x in _tensors([*arguments, *options.values()])))
    padding = -shape.numel() % VECTOR_ELEMENTS

    def flat(x: Tensor) -> Tensor:
        x = x.expand(shape).contiguous().view(-1)
        return F.pad(x, (0, padding), value=1) if padding else x

    arguments, options = _map_tensors(flat, arguments, options)
    y = function(*arguments, **options)
    return with_standalone_gradient((y[:-padding] if padding else y).view(shape))


class RegionGuard(TorchFunctionMode):
    """Active while the layer called `name` runs."""

    def __init__(self, name: str, mesh: Mesh) -> None:
        super().__init__()
        self.name, self.mesh = name, mesh

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        inputs = _tensors([*args, *options.values()]) if is_checked() else []
        name = getattr(func, "__name__", "").strip("_")
        if not any(map(is_split, inputs[: FOR_DTYPE_AFTER.get(name)])):
            return func(*args, **options)
        result = self._call(func, name, args, options, inputs)
        for output in _tensors([args[0] if name == "setitem" else result]):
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
        if any(output.is_floating_point() for output in _tensors([result])):
            raise self._refusal(f"calls {name} on a tensor that is split over the tp ranks")
        return result

    def _by_heads(self, func: Any, name: str, args: Any, options: Any, inputs: list[Tensor]) -> Any:
        slices = self.mesh.tp_slices // self.mesh.tp.size
        for x in filter(is_split, inputs):
            if x.dim() != 4 or x.size(HEADS) % slices:
                raise self._refusal(
                    f"calls {name} on split features of shape {list(x.shape)}, rather than [batch, "
                    "heads, sequence, features] with heads that divide by train.exact_max_tp"
                )

        def on_slice(*own: Any) -> Any:
            return func(*own[: len(args)], **dict(zip(options, own[len(args) :], strict=True)))

        return by_slices(on_slice, self.mesh, *args, *options.values())

    def _element_wise(
        self, func: Any, name: str, args: Any, options: Any, inputs: list[Tensor]
    ) -> Any:
        shape = torch.broadcast_shapes(*(x.shape for x in inputs))

        def expanded(x: Tensor) -> Tensor:
            if x.shape == shape or not (x.requires_grad and torch.is_grad_enabled()):
                return x
            if not isinstance(x, nn.Parameter):  # its gradient would be a sum in floating point
                raise self._refusal(f"broadcasts a computed tensor in {name}, among split features")
            return broadcast_use(x, shape, self.mesh.tp.size)

        args, options = _map_tensors(expanded, args, options)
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


def _tensors(values: Iterable[object]) -> list[Tensor]:
    """Those among `values`, and in lists among them."""
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for items in lists for x in items if isinstance(x, Tensor)]


def _map_tensors(
    change: Callable[[Tensor], Tensor], args: Iterable[Any], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def changed(value: Any) -> Any:
        return change(value) if isinstance(value, Tensor) else value

    return tuple(map(changed, args)), {name: changed(value) for name, value in options.items()}


@functools.cache
def _is_element_wise(name: str) -> bool:
    if name in ("max", "min", "rrelu"):  # tagged as such, but they may reduce, or draw numbers
        return False
    operator = getattr(
        torch.ops.aten, {"rdiv": "div", "rpow": "pow", "ipow": "pow"}.get(name, name), None
    )
    overloads = [getattr(operator, overload) for overload in getattr(operator, "overloads", list)()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)
