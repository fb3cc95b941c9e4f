"""What real ranks hold, save and send in a step, and what was planned for them."""

import contextlib
import dataclasses
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from runner.assembly import get_model
from runner.data.iterators import collate
from runner.data.sample_format import text_format
from runner.distributed import groups
from runner.distributed.numerics import SavedTensor
from runner.kernels.matmul import compute_weight
from runner.nn import head
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.tools.plan.estimate import estimates
from runner.tools.plan.state import OptimizerUsage
from runner.train.trainer import Trainer

# For each collective: which argument is the whole tensor, and how often it goes round a ring.
RING_PASSES = {
    "allreduce_": (0, 2),
    "broadcast_": (0, 1),
    "allgather_": (0, 1),
    "_allgather_base_": (0, 1),
    "reduce_scatter_": (1, 1),
    "_reduce_scatter_base_": (1, 1),
    "alltoall_base_": (1, 1),
}


class Saved:
    """The peak of the memory that autograd keeps, other than `resident` tensors."""

    def __init__(self, resident):
        self.resident, self.holders, self.peak = resident, Counter(), 0

    def pack(self, tensor):
        kept, storage = tensor.detach(), tensor.untyped_storage()
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            self.watch(kept, (storage.data_ptr(), storage.nbytes()))
        return kept

    def watch(self, holder, place):
        if place[0] not in self.resident:
            self.holders[place] += 1
            weakref.finalize(holder, self.holders.subtract, [place])
            self.peak = max(self.peak, sum(size for _, size in +self.holders))


class Sent(TorchDispatchMode):
    """The bytes that ring algorithms send for this rank's calls, by process group."""

    def __init__(self):
        super().__init__()
        self.by_group = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and (name := func._opname) != "recv_":
            boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
            group = torch.distributed.ProcessGroup.unbox(boxed)
            index, passes = (0, None) if name == "send" else RING_PASSES[name]
            share = 1 if passes is None else passes * (group.size() - 1) / group.size()
            self.by_group[group] += share * sum(t.nbytes for t in tree_leaves(args[index]))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def also_inside_operators(sent):
    """A dispatch mode is off inside a custom operator, such as attention across cp ranks."""

    def observed(collective):
        def call(*arguments, **options):
            is_off = _get_current_dispatch_mode() is None
            with sent if is_off else contextlib.nullcontext():
                return collective(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_gather_single", "reduce_scatter_single"):
            patch.setattr(groups, name, observed(getattr(groups, name)))
        yield


def estimate_of(config):
    (estimate,) = estimates([config], byte_tokenizer(), OptimizerUsage.of(config.optim))
    return estimate


def some_samples(config, count):
    length = config.data.seq_len
    more = {"documents": np.arange(length) // 5} if config.data.isolate_documents else {}
    texts = np.random.default_rng(0).integers(256, size=(count, length + 1))
    windows = [{"tokens": text[:-1], "labels": text[1:], **more} for text in texts]
    return collate(text_format(config).from_text(windows, byte_tokenizer()), range(count))


def observe_step(mesh, config):
    mesh.tp = dataclasses.replace(mesh.tp, shared=None)  # so that all traffic is a collective
    trainer = Trainer(config, get_model(config, mesh))
    samples = some_samples(config, config.train.global_batch // mesh.dp.size)
    saved = Saved({array.ctypes.data for array in samples.values()})
    cross_entropy = head._CrossEntropy.forward

    def watching(ctx, *arguments):  # the head keeps its gradients where no hook sees them
        loss = cross_entropy(ctx, *arguments)
        for grad in (grad for grad in tree_leaves(ctx.kept) if grad is not None):
            storage = grad.untyped_storage()
            saved.watch(grad, (storage.data_ptr(), storage.nbytes()))
        return loss

    def save(tensor, theirs=trainer.mesh.numerics.save):  # whose hook hides the one below
        kept, restore = theirs(tensor)
        return SavedTensor(saved.pack(tensor if kept.shape == tensor.shape else kept), restore)

    trainer.mesh.numerics.save = save
    head._CrossEntropy.forward = staticmethod(watching)
    try:
        with Sent() as sent, also_inside_operators(sent):
            with torch.autograd.graph.saved_tensors_hooks(saved.pack, lambda tensor: tensor):
                gradients = trainer.backward(samples)
            trainer.update(gradients)
            trainer.model.data_parallel.wait_for_weights()
    finally:
        head._CrossEntropy.forward = staticmethod(cross_entropy)
    return {**_state(trainer), "activations": saved.peak, "sent": _by_kind(sent, trainer.model)}


def _state(trainer):
    """Each part's bytes, counting once the memory that several tensors share."""
    model, inner, ema = trainer.model, trainer.optimizer.inner, trainer.ema
    held = [shard.tensor for shard in model.shards]
    tensors = {
        "weights": [*held, *map(compute_weight, held), *(shard.value for shard in model.shards)],
        "gradients": [
            t
            for shard in model.trainable
            for t in (shard.grad, shard.accumulator, shard.tensor.grad)
        ],
        "optimizer": tree_leaves(list(inner.state.values())) if inner else [],
        "ema": ema.tensors.values() if ema else [],
    }
    return {
        name: sum(s.nbytes() for s in {t.untyped_storage() for t in found if torch.is_tensor(t)})
        for name, found in tensors.items()
    }


def _by_kind(sent, model):
    mesh = model.mesh
    groups = {
        "tp": [mesh.tp],
        "pp": [mesh.pp, *(group for _, group, _ in model.ties)],
        "dp": [
            group
            for b in model.data_parallel.buckets
            for group in (b.options.shards, b.options.replicas)
        ],
        "ep": [mesh.ep],
        "cp": [mesh.cp],
    }
    return {
        kind: sum(sent.by_group[handle] for handle in {group.handle for group in members})
        for kind, members in groups.items()
    }
