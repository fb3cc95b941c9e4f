"""`get_model`: from a model's description to this rank's stages and their placement table.

describe     the provider builds all layers on the meta device, and the transforms rewrite them
partition    the layers are cut into pipeline stages, of which this rank takes its own
allocate     the data-parallel engine moves each stage's parameters into flat buckets
initialize   each rank draws its part of each weight, from the seed and the weight's name
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from runner.config.exact import exact_slices
from runner.config.schema import Config
from runner.distributed.buckets import members_of
from runner.distributed.data_parallel import DataParallel, ModelUse
from runner.distributed.groups import Group, ProcessGroups
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.distributed.numerics import Numerics
from runner.distributed.placement import LocalStorage, Shard, place, placement_of
from runner.exact.numerics import ExactNumerics
from runner.kernels.matmul import DTYPES
from runner.kernels.threads import all_threads
from runner.models.describe import (
    Layers,
    Provider,
    describe,
    global_names,
    named_modules,
    named_tensors,
)
from runner.nn.dropout import Dropout
from runner.nn.layer import cost_of, refuse_unsupported, statistics_of, weight_count
from runner.pipeline.model import Model, Tie
from runner.pipeline.own_forward import OwnForward, OwnForwardStage
from runner.pipeline.partition import partition
from runner.pipeline.stage import Stage
from runner.transforms import all_transforms


def get_model(
    config: Config,
    mesh: Mesh,
    provider: Provider | None = None,
    *,
    wrap_with_ddp: bool = True,
    initialize: bool = True,
    inference: bool = False,
    frozen: bool = False,
    numerics: Callable[[ProcessGroups], Numerics] | None = None,
) -> Model:
    """Build this rank's stages. On the meta device it takes no memory and no communication.

    Every rank describes the whole model, which costs no memory, and allocates only its own part.
    Pass `initialize=False` if every weight is about to be loaded, and then call
    `Model.broadcast_weights`. Without `wrap_with_ddp` the model has no gradients, and for
    `inference` it has no fp32 master weights either. A `frozen` one is like that, but FSDP
    shards it as it does the model that trains beside it.
    """
    mesh = mesh.with_numerics(numerics or numerics_of(config))
    layers = describe(config, mesh, all_transforms(), provider)
    refuse_unsupported(layers, mesh.layout)
    _key_dropout(layers, config.seed)
    names = global_names(layers)
    aliases = {path: names[t] for path, t in named_tensors(layers) if isinstance(t, nn.Parameter)}

    cuts = [
        {name: layers[name] for name in cut}
        for cut in partition(layers, mesh.layout, config.data.seq_len)
    ]
    used_by = _stages_that_use(cuts, names)
    # Every rank creates every group, also those of stages that it doesn't hold.
    tie_groups = {
        name: mesh.across_stages({index % mesh.pp.size for index in indices})
        for name, indices in used_by.items()
        if len(indices) > 1
    }
    copy_counts = sorted({placement_of(tensor).copies for tensor in names})
    same_shard = {count: mesh.split_tp(count) for count in copy_counts}

    use: ModelUse = "inference" if inference else "training" if wrap_with_ddp else "weights"
    engine = DataParallel(config, mesh, "frozen" if frozen else use)
    moved_buffers: dict[Tensor, Tensor] = {}
    stages, shards = [], []
    for index in range(mesh.pp.rank, len(cuts), mesh.pp.size):
        cut = cuts[index]
        paths = {names[tensor]: path for path, tensor in named_tensors(cut)}
        _take_own_copies(cut, {t for _, t in named_tensors(cut) if names[t] in tie_groups})
        _move_buffers(cut, mesh.device, moved_buffers)
        tensors = dict(named_tensors(cut))
        calls_own_blocks = any(isinstance(layer, OwnForward) for layer in cut.values())
        stage = (OwnForwardStage if calls_own_blocks else Stage)(
            cut,
            last=index == len(cuts) - 1,
            seed=config.seed,
            numerics=mesh.numerics,
            dtype=DTYPES[config.precision.name],
            recompute=config.train.recompute,
        )
        tied = {tensors[path] for name, path in paths.items() if name in tie_groups}
        units = stage.parameters_by_unit()
        wrapped, stage.buckets, storage = engine.wrap(stage, members_of(units, tied), len(units))
        stages.append(wrapped)
        for name, path in paths.items():
            tensor, placement = tensors[path], placement_of(tensors[path])
            local = storage.get(tensor) or LocalStorage(  # a buffer is in no bucket
                tensor.detach(), None, placement.box, mesh.replicas
            )
            tp_replicas = same_shard[placement.copies] if placement.split else mesh.tp
            first_stage = used_by[name][0] == index
            shards.append(Shard(name, tensor, local, tp_replicas, first_stage=first_stage))

    if initialize and mesh.device.type != "meta":
        with all_threads():
            _initialize(shards, config.seed, mesh.tp)
        engine.refresh_weights(frozen_too=True)
        engine.wait_for_weights()
    ties = [
        Tie(copies, group, source=_rank_of_first_copy(used_by[name], mesh.pp.size))
        for name, group in tie_groups.items()
        if (copies := [shard for shard in shards if shard.name == name])
    ]
    return Model(stages, mesh, shards, ties, engine, statistics_of(layers.values()), aliases)


def numerics_of(config: Config) -> Callable[[ProcessGroups], Numerics]:
    slices = exact_slices(config)
    return Numerics if slices is None else functools.partial(ExactNumerics, slices=slices)


def parameter_count(config: Config) -> int:
    """Of the whole model, with frozen parameters, and with tied ones once."""
    layers = describe(config, transforms=all_transforms())
    return weight_count(nn.ModuleList(layers.values()))


def flops_per_token(config: Config) -> float:
    """Of the forward and backward pass through the whole model, counted as in PaLM's MFU."""
    _, *layers = describe(config, transforms=all_transforms()).values()
    return 6 * sum(cost_of(layer, config.data.seq_len) for layer in layers)


def _key_dropout(layers: Layers, seed: int) -> None:
    for path, module in named_modules(layers):
        if isinstance(module, Dropout):
            module.key.fill_(key_of(seed, path))


def _stages_that_use(cuts: Sequence[Layers], names: Mapping[Tensor, str]) -> dict[str, list[int]]:
    """For each tensor's name, the indices of the stages that hold it. Several make a tie."""
    used_by: dict[str, list[int]] = {}
    for index, cut in enumerate(cuts):
        for name in dict.fromkeys(names[tensor] for _, tensor in named_tensors(cut)):
            used_by.setdefault(name, []).append(index)
    return used_by


def _rank_of_first_copy(stages: Sequence[int], pp: int) -> int:
    """Among the pipeline ranks that hold `stages`, the index of the one with the earliest."""
    return sorted({stage % pp for stage in stages}).index(stages[0] % pp)


def _take_own_copies(layers: Layers, shared: set[Tensor]) -> None:
    """Give a stage its own copy of each parameter that it shares, even on the same rank."""
    copies = {p: nn.Parameter(p.detach().clone(), p.requires_grad) for p in shared}
    for _, module in named_modules(layers):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in copies:
                place(copies[parameter], placement_of(parameter))
                module.register_parameter(name, copies[parameter])


def _move_buffers(layers: Layers, device: torch.device, moved: dict[Tensor, Tensor]) -> None:
    """Move buffers to `device`. `moved` records them, so that a shared one stays shared."""
    for _, owner in named_modules(layers):
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer not in moved:
                moved[buffer] = buffer.to(device)
            setattr(owner, name, moved[buffer])


def _initialize(shards: Iterable[Shard], seed: int, tp: Group) -> None:
    for shard in shards:
        placement = shard.placement
        if placement.initial is not None and shard.value.numel():
            placement.initialize(shard.value, shard.box, seed, shard.name, tp)
