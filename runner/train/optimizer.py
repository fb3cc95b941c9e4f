"""A PyTorch optimizer over the shards that this rank updates, with state keyed by their names."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import part_of, read
from runner.checkpoint.tensors import Part
from runner.config.optim import GroupConfig, OptimConfig
from runner.config.parallel import ParallelConfig
from runner.config.watched import WatchedOptions
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Shard, shard_of
from runner.distributed.whole_matrices import WholeMatrices, iteration_dtype
from runner.errors import InputError
from runner.pipeline.model import Model
from runner.train.optimizer_factory import build_optimizer, wants_whole_matrices
from runner.train.param_groups import match_groups, param_groups

NUMBER = "#"  # suffix of an optimizer state key ("slot") whose value is a Python number

LR_SCALE = "schedule_scale"  # a group's own learning rate, relative to optim.lr


class Optimizer:
    """It updates plain local tensors, so it is the same under TP, ZeRO and FSDP.

    `shard_of` gives each such tensor's name and placement. With `exact`, an update has the same
    bits however the tensors are sharded. All ranks must create it together.
    """

    def __init__(self, model: Model, config: OptimConfig, *, exact: bool = False) -> None:
        self.model, self.name = model, config.name
        if exact:
            _refuse_rounding_by_shard(config, model.mesh.device)
        mine = [shard for shard in model.trainable if shard.value.numel()]
        self.shards = sorted(mine, key=lambda shard: not shard.placement.decays)  # matrices first
        self.matrices = _whole_matrices(model, config, exact=exact)
        matched = match_groups(config.groups, model.names)
        self._options = WatchedOptions(config.options)
        if config.options:
            config = config.model_copy(update={"options": self._options})
        groups = param_groups(self.shards, matched, config)
        self.inner = build_optimizer(groups, config, self.matrices, exact=exact) if groups else None
        for group in self.inner.param_groups if self.inner else ():
            group[LR_SCALE] = _lr_scale(group, matched, config)
        self._allocate_adamw_state()
        self._is_checked = False

    def step(self, lr: float) -> None:
        with self.model.changing_weights():
            if self.inner is not None:
                for group in self.inner.param_groups:
                    group["lr"] = lr * group[LR_SCALE]
                for shard in self.shards:
                    shard.value.grad = shard.grad
                self.inner.step()
                for shard in self.shards:
                    shard.value.grad = None
        if not self._is_checked and self.inner is not None:
            self.parts()  # fail now, not at the first save, if state can't be saved
            for name in sorted(self._options.unread):
                raise InputError(f"optim.name={self.name} never reads optim.options.{name}")
            self._is_checked = True

    def parts(self) -> dict[str, Part]:
        """The optimizer state that this rank saves, by checkpoint key."""
        parts = {}
        for shard in (shard for shard in self.shards if shard.counted):
            for slot, value in self._state(shard).items():
                if isinstance(value, int | float):
                    dtype = torch.int64 if isinstance(value, int) else torch.float64
                    slot, value = slot + NUMBER, torch.tensor(value, dtype=dtype)
                key = f"optimizer/{slot}/{shard.name}"
                if isinstance(value, Tensor) and value.shape == shard.value.shape:
                    parts[key] = part_of(shard, value)
                elif isinstance(value, Tensor) and value.dim() == 0:
                    if not any(indices.start for indices in shard.box):
                        parts[key] = Part(value, (), ())
                elif value is not None:
                    raise InputError(
                        f"optim.name={self.name} keeps `{slot}`, which is neither a number nor "
                        "shaped like its parameter, so it would depend on the layout"
                    )
        return parts

    def load(self, checkpoint: Checkpoint) -> None:
        """A parameter that was frozen until now has no saved state, and starts afresh."""
        if self.inner is not None:
            self.inner.state.clear()  # so that the old and the new state never both take memory
        slots = defaultdict(list)
        for key in checkpoint.manifest.tensors:
            if key.startswith("optimizer/"):
                _, slot, name = key.split("/", 2)
                slots[name].append(slot)
        if self.inner is None:
            return
        # A state dict numbers the parameters in the order of the optimizer's own groups.
        held = (shard_of(tensor) for group in self.inner.param_groups for tensor in group["params"])
        state = {
            index: {
                slot.rstrip(NUMBER): _read_slot(checkpoint, slot, shard)
                for slot in slots[shard.name]
            }
            for index, shard in enumerate(held)
            if shard is not None and shard.name in slots
        }
        self.inner.load_state_dict({**self.inner.state_dict(), "state": state})
        self._allocate_adamw_state()

    def broadcast_state(self) -> None:
        """After `load`, broadcast the state to the replicas that didn't read it."""
        self.model.broadcast(
            {
                shard: [
                    value
                    for _, value in sorted(self._state(shard).items())
                    if isinstance(value, Tensor) and value.dim()
                ]
                for shard in self.shards
            }
        )

    def _allocate_adamw_state(self) -> None:
        """AdamW would allocate it after the first backward pass. A run that doesn't fit in memory
        should fail in its first step, and not in its second."""
        if self.inner is None or self.name not in ("adamw", "muon"):
            return
        settings = self.inner.defaults
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if settings["amsgrad"] else [])]
        for shard in (s for s in self.shards if self.name == "adamw" or not s.placement.hidden):
            state, value = self.inner.state[shard.value], shard.value
            state.setdefault("step", value.new_zeros(()) if settings["fused"] else torch.zeros(()))
            state.update({name: torch.zeros_like(value) for name in moments if name not in state})

    def _state(self, shard: Shard) -> dict[str, Any]:
        return self.inner.state.get(shard.value, {}) if self.inner else {}


def _read_slot(checkpoint: Checkpoint, slot: str, shard: Shard) -> Tensor | float:
    key = f"optimizer/{slot}/{shard.name}"
    stored = checkpoint.manifest.tensors[key]
    if stored.shape:
        part = part_of(shard, torch.empty_like(shard.value))
    else:
        dtype = {"int64": torch.int64, "float64": torch.float64}.get(stored.dtype, torch.float32)
        part = Part(torch.empty((), dtype=dtype), (), ())
    if shard.counted or not stored.shape:
        read(checkpoint, key, part)
    return part.values.item() if slot.endswith(NUMBER) else part.values


def _whole_matrices(model: Model, config: OptimConfig, *, exact: bool) -> WholeMatrices | None:
    if not wants_whole_matrices(config):
        return None
    dtype = iteration_dtype(model.stages()[0].dtype)
    matrices = WholeMatrices(model.trainable, model.mesh, dtype, batched=not exact)
    if not matrices.count:
        raise InputError(
            f"optim.name={config.name} is for the weights of linear layers between the model's "
            "first layer and its last, and none of those is trainable; use optim.name=adamw"
        )
    return matrices


def _lr_scale(
    group: dict[str, Any], matched: Mapping[str, GroupConfig], config: OptimConfig
) -> float:
    """What `optim.groups` asks for, times the group's own learning rate relative to `optim.lr`."""
    shards = [shard_of(tensor) for tensor in group["params"]]
    if None in shards:
        raise InputError(f"optim.name={config.name} must update the tensors that it is given")
    scales = {matched[shard.name].lr_scale for shard in shards if shard is not None}
    if len(scales) > 1:
        raise InputError(
            f"optim.name={config.name} merges groups to which optim.groups gives different "
            "learning rates; keep the groups that it is given apart"
        )
    has_own = config.honor_settings and config.lr > 0 and "lr" in group
    return max(scales, default=1.0) * (float(group["lr"]) / config.lr if has_own else 1.0)


def _refuse_rounding_by_shard(config: OptimConfig, device: torch.device) -> None:
    """Update a vector whole and in pieces: a kernel may round differently at a tensor's end."""
    results = []
    for length in (1024, 7):
        weights, *gradients = torch.randn(4, 1024, generator=torch.Generator()).to(device)
        pieces = list(weights.split(length))
        groups = [{"params": pieces, "weight_decay": config.weight_decay}]
        no_matrices = WholeMatrices([], Mesh(ParallelConfig()), torch.float32)
        settings = config.model_copy(update={"lr": 0.3})  # or the update's last bits wouldn't count
        optimizer = build_optimizer(groups, settings, no_matrices, exact=True)
        for gradient in gradients:
            for piece, grad in zip(pieces, gradient.split(length), strict=True):
                piece.grad = grad
            optimizer.step()
        results.append(weights)
    if not torch.equal(*results):
        raise InputError(
            f"train.exact: the bits of optim.name={config.name}'s updates depend on how a tensor "
            "is sharded. It must work element by element, without fused kernels"
        )
