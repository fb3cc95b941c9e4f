"""Measuring what a layer saves and sends, by running it on the meta device."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.errors import InputError
from runner.kernels.matmul import compute_weight
from runner.nn.batch import Batch
from runner.nn.linear import as_single_operator
from runner.pipeline.stage import Stage, is_expensive
from runner.tools.plan.meta_stubs import CountingGroup, as_on_device, ring_share

Tensors = tuple[Tensor, ...]


class Usage(NamedTuple):
    """A layer's bytes for one micro-batch.

    "Handed on" means also among its outputs, like an encoder's output, which many layers share.
    """

    saved: float  # for backward, excluding what is handed on
    saved_and_handed_on: float
    inputs: float  # all that it saves if it is recomputed, again in two parts
    inputs_handed_on: float
    outputs: float
    expensive: float  # what selective recomputation keeps besides the inputs
    tp_forward: float  # sent to the other ranks
    tp_backward: float
    ep_forward: float
    ep_backward: float
    cp_gathered: float  # the keys and values of whole sequences
    cp_sent: float  # to gather them once
    exchanges: float  # not bytes: the calls that send them


def trace(
    stage: Stage,
    inputs: Tensors,
    batch: Batch,
    groups: tuple[CountingGroup, CountingGroup],
    cp: int,
    device_type: str,
    *,
    compiled: bool,
) -> tuple[Usage, Tensors]:
    """Run a stage of one layer forward and backward. `groups` are its tp and its ep ranks."""
    saved: list[Tensor] = []

    def save(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    for group in groups:
        group.sent = group.calls = 0
    try:
        with as_on_device(device_type, stage.dtype) as kernels:
            with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
                outputs, losses = stage(inputs, batch)
            tp_forward, ep_forward = (group.sent for group in groups)
            roots = [root for root in (*outputs, *losses) if root.requires_grad]
            saved += _kept_on_contexts(roots)
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
        with (
            as_on_device(device_type, stage.dtype) as again,
            as_single_operator(),
            _ExpensiveOutputs() as expensive,
            torch.no_grad(),
        ):
            sent = [(group.sent, group.calls) for group in groups]
            stage(inputs, batch)
            for group, before in zip(groups, sent, strict=True):
                group.sent, group.calls = before
    except (RuntimeError, NotImplementedError) as error:
        raise InputError(
            f"task=plan runs each layer on tensors that have shapes but no values, and "
            f"{stage.names[0]} failed on them: {str(error).splitlines()[0]}\n"
            "Where it needs values, give it a branch for `x.is_meta` that does the same work"
        ) from error

    if compiled:
        saved = [kernels.recomputable.get(tensor.untyped_storage(), tensor) for tensor in saved]
    kept = _memory(saved) - _memory(
        [
            *stage.parameters(),
            *map(compute_weight, stage.parameters()),
            *stage.buffers(),
            *batch.fields.values(),
        ]
    )
    selected = _memory([*expensive.outputs, *again.attention_outputs])
    received, handed_on = _memory(inputs), _memory(outputs)
    parts = (kept - handed_on, kept & handed_on, received - handed_on, received & handed_on)
    sizes = [sum(storage.nbytes() for storage in part) for part in (*parts, handed_on, selected)]
    tp, ep = groups
    traffic = tp_forward, tp.sent - tp_forward, ep_forward, ep.sent - ep_forward
    gathered = cp * sum(expensive.own_keys_and_values)
    calls = tp.calls + ep.calls + 3 * len(expensive.own_keys_and_values)
    return Usage._make([*sizes, *traffic, gathered, ring_share(cp) * gathered, calls]), outputs


class _ExpensiveOutputs(TorchDispatchMode):
    """It also notes the bytes that attention gives to each all-gather over the cp ranks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.outputs: list[Tensor] = []
        self.own_keys_and_values: list[int] = []

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if is_expensive(func):
            self.outputs += [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if func.name() == "lockstep::context_attention":
            self.own_keys_and_values.append(args[1].nbytes + args[2].nbytes)
        elif func.name() == "lockstep::cp_all_gather":
            self.own_keys_and_values.append(args[0].nbytes)
        return result


def _memory(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    """Views of one tensor take its memory once."""
    return {tensor.untyped_storage() for tensor in tensors}


def _kept_on_contexts(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that autograd functions keep as attributes, which no hook gets to see."""
    seen, nodes = set(), [root.grad_fn for root in roots]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        attributes = tree_leaves(getattr(node, "__dict__", {}))
        yield from (value for value in attributes if isinstance(value, Tensor))
