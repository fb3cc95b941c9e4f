"""The optimizer: any `torch.optim.Optimizer`, over the shards that this rank updates.

The inner optimizer sees plain local tensors, the fp32 master shards, so it needs no knowledge of
tp, ZeRO or FSDP. Its state must be shaped like its parameter, or be a number. A state tensor then
has its parameter's box, and is saved and resharded as the weights are.

    __init__   `optim.groups` become parameter groups, and `optim.name` the inner optimizer
    step(lr)   lends each shard its gradient, steps, and refreshes the compute weights
    save       names each state `optimizer/SLOT/PARAMETER`

For example, under tp=2 each rank holds half of the rows of a column-parallel weight, and saves the
same rows of `optimizer/exp_avg/` and that weight's name.
"""

import contextlib
import fnmatch
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import TensorSlice, part_of, read
from runner.config import keys
from runner.config.optim import BUILT_IN_OPTIMIZERS, GroupConfig, OptimConfig
from runner.config.parallel import ParallelConfig
from runner.config.references import load_reference
from runner.config.request import suggest
from runner.config.unused import WatchedOptions
from runner.distributed.mesh import Mesh
from runner.distributed.placement import Shard, shard_of
from runner.distributed.whole_matrices import WholeMatrices, iteration_dtype
from runner.errors import InputError
from runner.kernels.threads import all_threads
from runner.pipeline.model import Model
from runner.train.muon import Muon
from runner.train.state import Snapshot, Stateful

UNMATCHED = GroupConfig(match="*")

WHOLE_MATRICES = "whole_matrices"  # a user's function asks for them by having this parameter

NUMBER = "#"  # suffix of an optimizer state key ("slot") whose value is a Python number

LR_SCALE = "schedule_scale"  # a group's own learning rate, relative to optim.lr


class Optimizer(Stateful):
    """All ranks must create it together. `shard_of` gives an inner tensor's name and placement."""

    def __init__(self, model: Model, config: OptimConfig) -> None:
        self.model, self.name = model, config.name
        numerics = model.mesh.numerics
        numerics.check_optimizer(config.name, functools.partial(_trial_optimizer, config))
        mine = [shard for shard in model.trainable if shard.value.numel()]
        self.shards = sorted(mine, key=lambda shard: not shard.placement.decays)  # matrices first
        self.matrices = _whole_matrices(model, config)
        matched = match_groups(config.groups, model.names)
        self._options = WatchedOptions(config.options)
        if config.options:
            config = config.model_copy(update={"options": self._options})
        groups = _param_groups(self.shards, matched, config)
        fused = not numerics.layout_invariant
        # Under ZeRO or FSDP, or with frozen layers, a rank may have nothing to update.
        self.inner = build_optimizer(groups, config, self.matrices, fused=fused) if groups else None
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
                with (
                    all_threads() if self.name in BUILT_IN_OPTIMIZERS else contextlib.nullcontext()
                ):
                    self.inner.step()
                for shard in self.shards:
                    shard.value.grad = None
        if not self._is_checked and self.inner is not None:
            self._saved_tensors()  # fail now, not at the first save, if state can't be saved
            for name in sorted(self._options.unread):
                raise InputError(f"optim.name={self.name} never reads optim.options.{name}")
            self._is_checked = True

    def save(self, snapshot: Snapshot) -> None:
        snapshot.tensors |= self._saved_tensors()

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        """A parameter that was frozen until now has no saved state, and starts afresh."""
        if self.inner is None:
            return
        self.inner.state.clear()  # so that the old and the new state never both take memory
        slots = defaultdict(list)
        for key in checkpoint.manifest.tensors:
            if key.startswith("optimizer/"):
                _, slot, name = key.split("/", 2)
                slots[name].append(slot)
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

    def restore(self, checkpoint: Checkpoint) -> None:
        """Broadcast the state to the replicas that didn't read it."""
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

    def _saved_tensors(self) -> dict[str, TensorSlice]:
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
                        parts[key] = TensorSlice(value, (), ())
                elif value is not None:
                    raise InputError(
                        f"optim.name={self.name} keeps `{slot}`, which is neither a number nor "
                        "shaped like its parameter, so it would depend on the layout"
                    )
        return parts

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


def build_optimizer(
    groups: list[dict[str, Any]],
    config: OptimConfig,
    matrices: WholeMatrices | None = None,
    *,
    fused: bool = True,
) -> torch.optim.Optimizer:
    """`fused` AdamW is the fastest, but rounds differently at the end of a tensor."""
    if config.name == "sgd":
        return _stock(torch.optim.SGD, groups, config, momentum=config.momentum, foreach=True)
    adamw = {"betas": config.betas, "eps": config.eps, "fused": fused, "foreach": not fused}
    if config.name == "adamw":
        return _stock(torch.optim.AdamW, groups, config, **adamw)
    if config.name == "muon":
        assert matrices is not None
        return Muon(groups, config.muon, matrices, **_arguments(torch.optim.AdamW, config, adamw))
    build = load_reference("optim.name", config.name)
    if build is getattr(torch.optim, "Muon", None):
        raise InputError(f"optim.name={config.name} can't see whole matrices; use optim.name=muon")
    if isinstance(build, type) and build.__module__.startswith("torch.optim"):
        return _stock(build, groups, config, **_stock_settings(build, config))
    asked = {WHOLE_MATRICES: matrices} if _wants_whole_matrices(config) else {}
    optimizer = build(groups, config, **asked)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optim.name={config.name} must return a torch.optim.Optimizer")
    return optimizer


def match_groups(groups: Iterable[GroupConfig], names: Mapping[str, str]) -> dict[str, GroupConfig]:
    """The first group that matches each parameter, given the whole model's `names` by path.

    A tied weight matches under any of its paths.
    """
    found: dict[str, GroupConfig] = {}
    for group in groups:
        matches = {name for path, name in names.items() if fnmatch.fnmatchcase(path, group.match)}
        if not matches:
            hint = suggest(group.match, names) or f"; names look like {', '.join(list(names)[:4])}"
            raise InputError(f"optim.groups: {group.match} matches no parameter{hint}")
        if matches <= found.keys():
            raise InputError(
                f"optim.groups: earlier groups match all that {group.match} matches, and the "
                "first match wins; move it up"
            )
        found = dict.fromkeys(matches, group) | found
    return dict.fromkeys(names.values(), UNMATCHED) | found


def _param_groups(
    shards: Iterable[Shard], matched: Mapping[str, GroupConfig], config: OptimConfig
) -> list[dict[str, Any]]:
    """PyTorch's parameter groups. Matrices never share one with norms and biases."""
    groups: dict[object, dict[str, Any]] = {}
    for shard in shards:
        group, is_matrix = matched[shard.name], shard.placement.decays
        usual = config.weight_decay if is_matrix else 0.0
        decay = usual if group.weight_decay is None else group.weight_decay
        kind = is_matrix, decay, group.lr_scale
        groups.setdefault(kind, {"params": [], "weight_decay": decay})["params"].append(shard.value)
    return list(groups.values())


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
    has_own = config.lr > 0 and "lr" in group
    return max(scales, default=1.0) * (float(group["lr"]) / config.lr if has_own else 1.0)


def _stock(
    stock: Callable[..., torch.optim.Optimizer],
    groups: list[dict[str, Any]],
    config: OptimConfig,
    **settings: Any,
) -> torch.optim.Optimizer:
    try:
        return stock(groups, **_arguments(stock, config, settings))
    except (TypeError, ValueError) as error:
        raise InputError(f"optim.name={config.name} refuses its settings: {error}") from error


def _arguments(
    stock: Callable[..., object], config: OptimConfig, settings: dict[str, Any]
) -> dict[str, Any]:
    """A `torch.optim` class's keyword arguments: the learning rate, `settings` and the options."""
    settings = settings | {"lr": config.lr}
    ours = {*settings, "params", "weight_decay"}
    free = [name for name in inspect.signature(stock).parameters if name not in ours]
    for name in (name for name in config.options if name not in free):
        if name in ours and name in OptimConfig.model_fields:
            hint = f"; set optim.{name}"
        elif config.name == "muon" and name in type(config.muon).model_fields:
            hint = f"; set optim.muon.{name}"
        else:
            hint = suggest(name, free) or f"; it takes {', '.join(free)}"
        raise InputError(f"optim.name={config.name} takes no optim.options.{name}{hint}")
    return settings | dict(config.options)


def _stock_settings(stock: type, config: OptimConfig) -> dict[str, Any]:
    """The `optim.*` values that a `torch.optim` class accepts. Setting any other is an error."""
    arguments, settings = inspect.signature(stock).parameters, {}
    for name in ("betas", "eps", "momentum"):
        value, default = getattr(config, name), OptimConfig.model_fields[name].default
        is_pair = isinstance(value, tuple)  # Adafactor's `eps` is a pair, and so not ours
        if name in arguments and isinstance(arguments[name].default, tuple) == is_pair:
            settings[name] = value
        elif value != default:
            raise InputError(
                f"optim.name={config.name} takes no optim.{name}; leave that key out, or on a "
                f"resume set {keys.spell(f'optim.{name}', default)}"
            )
    return settings


def _wants_whole_matrices(config: OptimConfig) -> bool:
    if config.name in BUILT_IN_OPTIMIZERS:
        return config.name == "muon"
    build = load_reference("optim.name", config.name)
    return WHOLE_MATRICES in inspect.signature(build).parameters


def _whole_matrices(model: Model, config: OptimConfig) -> WholeMatrices | None:
    if not _wants_whole_matrices(config):
        return None
    dtype = iteration_dtype(model.stages()[0].dtype)
    batched = not model.mesh.numerics.layout_invariant
    matrices = WholeMatrices(model.trainable, model.mesh, dtype, batched=batched)
    if not matrices.count:
        raise InputError(
            f"optim.name={config.name} is for the weights of linear layers between the model's "
            "first layer and its last, and none of those is trainable; use optim.name=adamw"
        )
    return matrices


def _trial_optimizer(config: OptimConfig, tensors: list[Tensor]) -> torch.optim.Optimizer:
    """For `Numerics.check_optimizer`. The rate is large, so that an update's last bits count."""
    groups = [{"params": tensors, "weight_decay": config.weight_decay}]
    no_matrices = WholeMatrices([], Mesh(ParallelConfig()), torch.float32)
    return build_optimizer(groups, config.model_copy(update={"lr": 0.3}), no_matrices, fused=False)


def _read_slot(checkpoint: Checkpoint, slot: str, shard: Shard) -> Tensor | float:
    key = f"optimizer/{slot}/{shard.name}"
    stored = checkpoint.manifest.tensors[key]
    if stored.shape:
        part = part_of(shard, torch.empty_like(shard.value))
    else:
        dtype = {"int64": torch.int64, "float64": torch.float64}.get(stored.dtype, torch.float32)
        part = TensorSlice(torch.empty((), dtype=dtype), (), ())
    if shard.counted or not stored.shape:
        read(checkpoint, key, part)
    return part.values.item() if slot.endswith(NUMBER) else part.values
