"""Checking the tensor-parallel plan of a class in `transformers`, as some have been wrong.

When a pass reaches a block, two twins of it run on its inputs and weights, in fp32: one split like
the block, and one whole. Their outputs must agree, and so must the gradients of the input and of
each parameter that isn't split. A rank never holds more than one whole block.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.distributed.mesh import Mesh
from runner.distributed.placement import placement_of, whole, within
from runner.kernels.matmul import compute_weight
from runner.models.describe import describe, named_modules
from runner.pipeline.own_forward import OwnForward
from runner.transforms import all_transforms

TOLERANCE = 1e-3  # relative to a tensor's norm
OUTPUT, INPUT_GRADIENT = "its output", "the gradient of its input"


@contextlib.contextmanager
def comparing_splits(body: OwnForward, config: Config, mesh: Mesh) -> Iterator[list[str]]:
    """Around one pass, after which the list says what differs."""
    problems: list[str] = []
    unsplit = Mesh(ParallelConfig(), device=mesh.device)
    split_layers, whole_layers = (describe(config, m, all_transforms()) for m in (mesh, unsplit))
    names = {module: name for name, module in named_modules(whole_layers)}

    def compare(twins: list[nn.Module], block: nn.Module, *inputs: Any) -> None:
        own = {name: compute_weight(p).detach().float() for name, p in block.named_parameters()}
        joined = {name: _joined(own[name], p, mesh.tp) for name, p in block.named_parameters()}
        found, expected = (
            _results(twin, block, weights, inputs)
            for twin, weights in zip(twins, (own, joined), strict=True)
        )
        for name, parameter in block.named_parameters():
            if name in found and placement_of(parameter).grad_needs_tp_reduce:
                mesh.tp.all_reduce_(found[name])
        # A gradient that is zero but for rounding, as a key's bias has, can't be judged by itself.
        floor = TOLERANCE * expected[INPUT_GRADIENT].norm()
        for name, tensor in expected.items():
            if (found[name] - tensor).norm() > TOLERANCE * tensor.norm().clamp(min=floor):
                what = name if name in (OUTPUT, INPUT_GRADIENT) else f"the gradient of its {name}"
                problems.append(f"{names[twins[1]]} differs from the unsplit block in {what}")
                return

    with contextlib.ExitStack() as hooks:
        each = (_blocks(layers) for layers in (split_layers, whole_layers))
        for block, *twins in zip(body.inner_blocks, *each, strict=True):
            hook = functools.partial(compare, twins)
            hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
        yield problems


def _blocks(layers: Mapping[str, nn.Module]) -> list[nn.Module]:
    (body,) = (layer for layer in layers.values() if isinstance(layer, OwnForward))
    return list(body.eval().inner_blocks)


def _joined(own: Tensor, parameter: Tensor, tp: Group) -> Tensor:
    placement = placement_of(parameter)
    if not placement.split:
        return own
    tensor = own.new_zeros(placement.shape)
    tensor[within(placement.box, whole(placement.shape))] = own
    return tp.all_reduce_(tensor)


def _results(
    twin: nn.Module, block: nn.Module, weights: Mapping[str, Tensor], inputs: Any
) -> dict[str, Tensor]:
    """What `twin` adds to its input, and the gradients of a random projection of that."""
    (x, *args), kwargs = tree_map_only(Tensor, _fp32_copy, inputs)
    learning = {
        name: weights[name].clone().requires_grad_()
        for name, parameter in block.named_parameters()
        if parameter.requires_grad and not placement_of(parameter).split
    }
    leaves = {INPUT_GRADIENT: x.requires_grad_(), **learning}
    state = {**dict(block.named_buffers()), **weights, **learning}
    with (
        torch.enable_grad(),
        torch.autocast(x.device.type, enabled=False),
        torch._C.DisableTorchFunction(),  # and so a CPU's emulation of autocast
    ):
        output = functional_call(twin, state, (x.clone(), *args), kwargs)
        added = (output if isinstance(output, Tensor) else output[0]) - x
        direction = torch.randn(added.shape, generator=torch.Generator().manual_seed(0)).to(added)
        grads = torch.autograd.grad(added, [*leaves.values()], direction, materialize_grads=True)
    return {OUTPUT: added.detach()} | dict(zip(leaves, map(Tensor.contiguous, grads), strict=True))


def _fp32_copy(x: Tensor) -> Tensor:
    return x.detach().to(torch.float32, copy=True) if x.is_floating_point() else x
