"""What a layer needs to run on the meta device as it would on a real rank."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from runner.kernels.precision import MATMULS, autocast


def ring_share(ranks: int) -> float:
    """The part of a whole tensor that each rank sends in one pass around a ring."""
    return (ranks - 1) / ranks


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


class _Done:
    def wait(self) -> None:
        pass


@contextlib.contextmanager
def as_on_device(device_type: str, dtype: torch.dtype) -> Iterator["_Kernels"]:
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
