"""A PyTorch optimizer over the shards that this rank updates, with state keyed by their names."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import part_of, read
from runner.checkpoint.tensors import Part
from runner.config.optim import OptimConfig
from runner.config.references import load_reference
from runner.errors import InputError
from runner.parallel.model import Model
from runner.parallel.placement import Shard, shard_of

NUMBER = "#"  # suffix of an optimizer state key ("slot") whose value is a Python number

LR_SCALE = "schedule_scale"  # a group's own learning rate, relative to optim.lr


class Optimizer:
    """It updates plain local tensors, so it is the same under TP, ZeRO and FSDP.

    `shard_of` gives each such tensor's name and placement.
    """

    def __init__(self, model: Model, config: OptimConfig) -> None:
        self.model, self.name = model, config.name
        mine = [shard for shard in model.shards if shard.trainable and shard.value.numel()]
        matrices = [shard for shard in mine if shard.placement.decays]
        vectors = [shard for shard in mine if not shard.placement.decays]  # norms and biases
        self.shards = matrices + vectors
        groups = [
            {"params": [shard.value for shard in shards], "weight_decay": decay}
            for shards, decay in ((matrices, config.weight_decay), (vectors, 0.0))
            if shards
        ]
        self.inner = build_optimizer(groups, config) if groups else None
        if self.inner is not None and config.name == "adamw":
            # AdamW would allocate this after the first backward pass. A run that doesn't fit in
            # memory should fail in its first step, and not in its second.
            for value in (shard.value for shard in self.shards):
                moments = {name: torch.zeros_like(value) for name in ("exp_avg", "exp_avg_sq")}
                self.inner.state[value] = {"step": value.new_zeros(()), **moments}
        self._is_checked = False
        for group in self.inner.param_groups if self.inner else ():
            if any(shard_of(tensor) is None for tensor in group["params"]):
                raise InputError(f"optim.name={self.name} must update the tensors that it is given")
            scaled = config.honor_settings and config.lr > 0 and "lr" in group
            group[LR_SCALE] = float(group["lr"]) / config.lr if scaled else 1.0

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
        if not self._is_checked:  # fail now, not at the first save, if state can't be saved
            self.parts()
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


def build_optimizer(groups: list[dict[str, Any]], config: OptimConfig) -> torch.optim.Optimizer:
    if config.name == "adamw":
        return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.lr, config.momentum, foreach=True)
    build = load_reference("optim.name", config.name)
    optimizer: torch.optim.Optimizer
    if isinstance(build, type) and build.__module__.startswith("torch.optim"):
        optimizer = build(groups, lr=config.lr, **_stock_settings(build, config))
    else:
        optimizer = build(groups, config)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optim.name={config.name} must return a torch.optim.Optimizer")
    return optimizer


def _stock_settings(stock: type, config: OptimConfig) -> dict[str, Any]:
    """The `optim.*` values that a `torch.optim` class accepts. Setting any other is an error."""
    arguments, settings = inspect.signature(stock).parameters, {}
    for name in ("betas", "eps", "momentum") if config.honor_settings else ():
        value = getattr(config, name)
        if name in arguments and isinstance(arguments[name].default, tuple) == isinstance(
            value, tuple
        ):
            settings[name] = value
        elif value != OptimConfig.model_fields[name].default:
            raise InputError(f"optim.name={config.name} takes no optim.{name}; leave that key out")
    return settings
