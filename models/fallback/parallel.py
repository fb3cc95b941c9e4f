"""Putting our linear layers in place of a model's own, split as its tensor-parallel plan says.

They accumulate gradients in the buckets, keep a half-precision copy, and can have LoRA's adapters.
Stacks of experts are cast too. Every other parameter stays in fp32, with a copy on each tp rank.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runner.distributed.mesh import Mesh
from runner.distributed.placement import place, placement_of
from runner.kernels.matmul import compute_weight
from runner.models.fallback.building import is_linear
from runner.models.fallback.configs import size_in
from runner.nn.layer import UnsupportedLayoutError
from runner.nn.layers import (
    ColumnParallelLinear,
    LinearOperator,
    ParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

LINEAR_STYLES = {"colwise": ColumnParallelLinear, "rowwise": RowParallelLinear}
IN_A_REGION = "replicated_with_grad_allreduce"  # as a norm that all ranks' heads share
# A router stays a plain module with an fp32 weight, as some classes compute with that themselves.
ROUTER = re.compile(r"(^|\.)(router|gate|wg)(\.|$)")


class AutocastOperator(LinearOperator):
    """Gives half precision where `nn.Linear` would, so that the model's own code runs in that."""

    def column(self, layers: Sequence[ParallelLinear], x: Tensor, bias: Tensor | None) -> Tensor:
        return super().column(layers, _autocast(x, layers[0]), bias)

    def row(self, layer: ParallelLinear, x: Tensor) -> Tensor:
        return super().row(layer, _autocast(x, layer))


def parallelize(network: Any, blocks: Sequence[nn.Module], mesh: Mesh) -> None:
    """Convert the `blocks` of `network`, in place."""
    inside = {module for block in blocks for module in block.modules()}
    modules = {p: m for p, m in network.named_modules(remove_duplicate=False) if m in inside}
    styles = dict(_styles(network, modules, mesh.tp.size)) if mesh.tp.size > 1 else {}
    kept_in_fp32 = {*network._keep_in_fp32_modules, *network._keep_in_fp32_modules_strict}
    converted: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    for path, module in modules.items():
        is_router = bool(ROUTER.search(path)) and path not in styles
        if is_linear(module) and not is_router and kept_in_fp32.isdisjoint(path.split(".")):
            linear = _our_linear(module, styles.get(path), mesh)
            for name, ours in list(linear.named_parameters()):
                theirs = getattr(module, name)
                ours.requires_grad_(theirs.requires_grad)
                setattr(linear, name, converted.setdefault(theirs, ours))
            network.set_submodule(path, linear)
        elif styles.get(path) == IN_A_REGION:
            for parameter in module.parameters():
                _declare(parameter, grad_needs_tp_reduce=True)
        elif isinstance(module, Conv1D):
            _declare(module.weight, hidden=True)
        elif type(module).__name__.endswith("Experts"):
            _convert_experts(module)
    for name, parameter in network.named_parameters():
        shape = placement_of(parameter).shape
        if name.endswith(("bias", "A_log")) or sum(size > 1 for size in shape) < 2:
            _declare(parameter, is_like_a_bias=True, hidden=False)


def _styles(network: Any, modules: dict[str, nn.Module], tp: int) -> Iterator[tuple[str, str]]:
    """The plan's style for each of `modules` that it names. The two tables are always split."""

    def refusal(reason: str) -> UnsupportedLayoutError:
        return UnsupportedLayoutError(
            f"transformers' {type(network).__name__} doesn't support parallel.tp={tp}: "
            f"{reason}; try parallel.tp=1, with ddp=fsdp if it is too large for one device"
        )

    plan, found = network.tp_plan or {}, set()
    for path, module in modules.items():
        own = (f"{path}.{name}" for name, _ in module.named_parameters(recurse=False))
        for name in (path, *own):
            if (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))) is None:
                continue
            is_split = style in LINEAR_STYLES and is_linear(module)
            if name != path or not (is_split or style == IN_A_REGION):
                raise refusal(
                    f"its plan has {style} for {name}, and only linear layers that are colwise or "
                    "rowwise, and replicated norms between them, can be split"
                )
            found.add(style)
            yield path, style
    if not found >= LINEAR_STYLES.keys():
        raise refusal("it has no plan that splits its layers")
    for field in ("num_attention_heads", "num_key_value_heads"):
        if (heads := size_in(network.config, field)) and heads % tp:
            raise refusal(f"its {field} is {heads}, and a head can't be split or copied")


def _our_linear(theirs: Any, style: str | None, mesh: Mesh) -> ParallelLinear:
    kind = LINEAR_STYLES.get(style or "", ReplicatedLinear)
    linear: Any = kind(theirs.in_features, theirs.out_features, mesh, bias=theirs.bias is not None)
    linear.operator = AutocastOperator()
    linear.in_features, linear.out_features = theirs.in_features, theirs.out_features
    _declare(linear.weight, hidden=True)
    for parameter in linear.parameters() if style == IN_A_REGION else ():
        _declare(parameter, grad_needs_tp_reduce=True)
    result: ParallelLinear = linear
    return result


def _convert_experts(experts: nn.Module) -> None:
    """Autocast doesn't cover the grouped matmul, so its forward sees the stacks already cast."""
    stacks = {name: p for name, p in experts.named_parameters(recurse=False) if p.dim() == 3}
    for stack in stacks.values():
        _declare(stack, stacked=True, hidden=True, cast_to_compute_dtype=True)

    def cast(module: nn.Module, _: object) -> None:
        for name in stacks:
            stack = getattr(module, name)
            rounded = stack.to(compute_weight(stack).dtype)
            vars(module)[name] = rounded.float() if stack.is_cpu else rounded

    def restore(module: nn.Module, *_: object) -> None:
        for name in stacks:
            del vars(module)[name]

    experts.register_forward_pre_hook(cast)
    experts.register_forward_hook(restore, always_call=True)


def _declare(parameter: Tensor, **facts: Any) -> None:
    place(parameter, replace(placement_of(parameter), **facts))


def _autocast(x: Tensor, layer: ParallelLinear) -> Tensor:
    is_cast = x.is_cuda and torch.is_autocast_enabled("cuda")
    return x.to(compute_weight(layer.weight).dtype) if is_cast else x
