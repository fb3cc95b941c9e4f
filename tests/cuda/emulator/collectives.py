"""NCCL, played by gloo. Each collective first checks what the real backend would.

The checks sit on c10d's operators, so they also see the calls of DDP's C++ reducer and of FSDP.
"""

import functools
import inspect

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from tests.cuda.emulator.aliases import on_host

LIBRARY = torch.library.Library("c10d", "IMPL")
# Real gloo copies these collectives' CUDA tensors through the host by itself.
GLOO_TAKES_CUDA = (
    *("allreduce_", "broadcast_", "allgather_", "_allgather_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_"),
)
OPERATORS = (*GLOO_TAKES_CUDA, "alltoall_base_", "gather_", "scatter_", "reduce_", "send", "recv_")

nccl_groups = set()  # by name


def install():
    for name in OPERATORS:
        # Every call passes this dispatch key, just before the kernel for its device.
        LIBRARY.impl(name, functools.partial(_collective, name), "BackendSelect")
    dist.init_process_group = _over_gloo(dist.init_process_group, is_default=True)
    dist.new_group = _over_gloo(dist.new_group, is_default=False)
    dist.batch_isend_irecv = functools.partial(_batch_isend_irecv, dist.batch_isend_irecv)


def _is_nccl(group):
    return group.group_name in nccl_groups


def _over_gloo(create, is_default):
    def create_over_gloo(*arguments, **named):
        call = inspect.signature(create).bind(*arguments, **named)
        backend, call.arguments["backend"] = call.arguments.get("backend"), "gloo"
        group = create(*call.args, **call.kwargs)
        if is_default:
            nccl_groups.clear()
        inherits = backend is None and _is_nccl(dist.group.WORLD)
        made = dist.group.WORLD if is_default else group
        if (backend == "nccl" or inherits) and isinstance(made, dist.ProcessGroup):
            nccl_groups.add(made.group_name)
            _refuse_shared_gpus(made)
        return group

    return create_over_gloo


def _refuse_shared_gpus(group):
    store, uuid = group.get_group_store(), torch.cuda.get_device_properties().uuid
    if store.add(f"ranks on {uuid}", 1) > 1:
        raise dist.DistBackendError(f"NCCL error: duplicate GPU detected: {uuid}")


def _collective(name, *arguments):
    group = dist.ProcessGroup.unbox(next(a for a in arguments if isinstance(a, torch.ScriptObject)))
    for tensor in (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)):
        if reason := _why_refused(name, tensor, group):
            raise RuntimeError(f"{name} of a {tensor.device} tensor: {reason}")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    result = getattr(torch.ops.c10d, name).default.redispatch(keys, *tree_map(on_host, arguments))
    return (arguments[0], result[1]) if isinstance(result, tuple) else result


def _why_refused(name, tensor, group):
    if not tensor.is_cuda:
        return "NCCL takes no CPU tensors" if _is_nccl(group) else None
    if tensor.device.index != torch.cuda.current_device() or not tensor.is_contiguous():
        return "it must be contiguous, and on this rank's GPU"
    if _is_nccl(group):
        return None
    if _is_nccl(dist.group.WORLD):
        return "this is a gloo group, in a run that has NCCL for its GPU tensors"
    return None if name in GLOO_TAKES_CUDA else "gloo takes only CPU tensors here"


class _Coalesced:
    def __init__(self, works):
        self.works = works

    def wait(self):
        while self.works:
            self.works.pop().wait()


def _batch_isend_irecv(post, operations):
    """gloo gives a work for each operation, and NCCL one for the whole batch."""
    works = post(operations)
    return [_Coalesced(works)] if _is_nccl(operations[0].group) else works
