"""Measuring what a layer saves for backward and sends, by running it on the meta device.

`trace` runs a `Stage` of one layer twice: forward and backward, for what autograd saves, and then
forward alone, for what selective recomputation would keep. Meta tensors have shapes but no values
and no kernels, so `CountingGroup` stands in for the other ranks, and `_Kernels` for the device.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.distributed.numerics import SavedTensor
from runner.errors import InputError
from runner.kernels.matmul import MATMULS, autocast, compute_weight
from runner.nn.batch import Batch
from runner.nn.linear import as_single_operator
from runner.pipeline.objective import Objective
from runner.pipeline.stage import Stage, is_expensive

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


class CountingGroup(dist.ProcessGroup):
    """A process group that counts the bytes this rank would send. Its peers send what it does."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.sent, self.calls = 0.0, 0

    def allreduce(self, tensors: list[Tensor], *_: object) -> Any:  # type: ignore[override]
        return self._send(tensors, passes=2)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: object) -> Any:  # type: ignore[override]
        for output in outputs[0]:
            output.copy_(inputs[0])
        return self._send(outputs[0])

    def all_gather_single(self, whole: Tensor, *_: object) -> Any:
        return self._send([whole])

    def reduce_scatter_single(self, _: object, whole: Tensor, *__: object) -> Any:
        return self._send([whole])

    # Their names in PyTorch 2.11.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]

    def all_to_all_single(self, _: object, rows: Tensor, *__: object) -> Any:
        return self._send([rows])

    alltoall_base = all_to_all_single  # type: ignore[assignment]  # its name in PyTorch 2.11

    def _send(self, tensors: Sequence[Tensor], passes: int = 1) -> "_Done":
        self.sent += passes * ring_share(self.size()) * sum(tensor.nbytes for tensor in tensors)
        self.calls += 1
        return _Done()


def trace(
    stage: Stage,
    inputs: Tensors,
    batch: Batch,
    objective: Objective,
    groups: tuple[CountingGroup, CountingGroup],
    cp: int,
    device_type: str,
    *,
    compiled: bool,
) -> tuple[Usage, Tensors]:
    """Run a stage of one layer forward and backward. `groups` are its tp and its ep ranks."""
    saved: list[Tensor] = []

    def save(tensor: Tensor) -> SavedTensor:
        saved.append((record := stage.numerics.save(tensor)).kept)
        return record

    tp, ep = groups
    tp.sent = tp.calls = ep.sent = ep.calls = 0
    try:
        with _as_on_device(device_type, stage.dtype) as kernels:
            with torch.autograd.graph.saved_tensors_hooks(save, lambda record: record.restore()):
                outputs, losses = stage(inputs, batch, objective)
            tp_forward, ep_forward = tp.sent, ep.sent
            roots = [root for root in (*outputs, *losses) if root.requires_grad]
            saved += _kept_on_contexts(roots)
            torch.autograd.backward(roots, [torch.empty_like(root) for root in roots])
        traffic = tp_forward, tp.sent - tp_forward, ep_forward, ep.sent - ep_forward
        calls = tp.calls + ep.calls
        with (
            _as_on_device(device_type, stage.dtype) as again,
            as_single_operator(),
            _ExpensiveOutputs() as expensive,
            torch.no_grad(),
        ):
            stage(inputs, batch, objective)
    except (RuntimeError, NotImplementedError) as error:
        raise InputError(
            f"task=plan runs each layer on tensors that have shapes but no values, and "
            f"{stage.names[0]} failed on them: {str(error).splitlines()[0]}\n"
            "Where it needs values, give it a branch for `x.is_meta` that does the same work"
        ) from error

    if compiled:
        saved = [kernels.recomputable.get(tensor.untyped_storage(), tensor) for tensor in saved]
    weights = [*stage.parameters(), *map(compute_weight, stage.parameters()), *stage.buffers()]
    kept = _memory(saved) - _memory([*weights, *batch.fields.values()])
    selected = _memory([*expensive.outputs, *again.attention_outputs])
    received, handed_on = _memory([stage.numerics.save(x).kept for x in inputs]), _memory(outputs)
    parts = (kept - handed_on, kept & handed_on, received - handed_on, received & handed_on)
    sizes = [sum(storage.nbytes() for storage in part) for part in (*parts, handed_on, selected)]
    gathered = cp * sum(expensive.own_keys_and_values)
    calls += 3 * len(expensive.own_keys_and_values)
    return Usage._make([*sizes, *traffic, gathered, ring_share(cp) * gathered, calls]), outputs


def ring_share(ranks: int) -> float:
    """The part of a whole tensor that each rank sends in one pass around a ring."""
    return (ranks - 1) / ranks


class _Done:
    def wait(self) -> None:
        pass


@contextlib.contextmanager
def _as_on_device(device_type: str, dtype: torch.dtype) -> Iterator["_Kernels"]:
    """Make operations on meta tensors save for backward what they would on `device_type`."""
    on_gpu = device_type != "cpu"
    kernels = _Kernels(dtype, on_gpu)
    with kernels, autocast(dtype, torch.device("meta" if on_gpu else "cpu")):
        yield kernels


class _Kernels(TorchFunctionMode):
    """What the meta device lacks: autocast, fused attention, and values to route tokens by."""

    def __init__(self, dtype: torch.dtype, on_gpu: bool) -> None:
        super().__init__()
        self.dtype, self.on_gpu = dtype, on_gpu
        self.attention_outputs: list[Tensor] = []
        # The results that `torch.compile` would recompute in backward, each with its input.
        self.recomputable: dict[UntypedStorage, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in MATMULS and "out" not in kwargs:
            args = tuple(map(self._cast, args))
            kwargs = {name: self._cast(value) for name, value in kwargs.items()}
        stand_ins: dict[object, Callable[..., Any]] = {
            F.scaled_dot_product_attention: self._attention,
            Tensor.bincount: _even_counts,  # for users' own routers
            torch.bincount: _even_counts,
        }
        called: Callable[..., Any] = stand_ins.get(func, func)
        result = called(*args, **kwargs)
        if func in (Tensor.float, F.silu):  # a norm's input in fp32, and SwiGLU's gate
            self.recomputable[result.untyped_storage()] = args[0]
        return result

    def _cast(self, value: object) -> object:
        if self.on_gpu and isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        return value

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        learns_mask = attn_mask is not None and attn_mask.requires_grad
        if not self.on_gpu and (dropout_p or learns_mask):  # a CPU has no fused kernel for these
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, *args, **kwargs
            )
        additive = None if attn_mask is None else attn_mask.to(query.dtype)
        mixed: Tensor = _FusedAttention.apply(query, key, value, additive)  # type: ignore[no-untyped-call]
        self.attention_outputs.append(mixed)
        return mixed


class _FusedAttention(torch.autograd.Function):
    """Like flash attention, it saves one number for each query in place of all the scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, *others: Tensor | None) -> Tensor:
        mixed = torch.empty_like(query)
        log_totals = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(mixed, log_totals, query, *others)
        return mixed

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else torch.empty_like(x) for x in ctx.saved_tensors[2:])


def _even_counts(indices: Tensor, minlength: int = 1) -> Tensor:
    """A stand-in for `bincount` that gives each expert an equal share of the tokens."""
    return (torch.arange(minlength + 1) * indices.numel() // minlength).diff()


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
