"""`get_model`: from a model's description to this rank's stages and their placement table.

describe     the provider builds all layers on the meta device, and the transforms rewrite them
partition    the layers are cut into pipeline stages, of which this rank takes its own
allocate     the data-parallel engine moves each stage's parameters into flat buckets
initialize   each rank draws its part of each weight, from the seed and the weight's name
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from runner.config.exact import exact_slices
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.buckets import members_of
from runner.distributed.data_parallel import DataParallel, Purpose
from runner.distributed.groups import Group, ProcessGroups
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.distributed.numerics import Numerics
from runner.distributed.placement import LocalStorage, Shard, place, placement_of
from runner.exact.numerics import ExactNumerics
from runner.kernels.precision import DTYPES
from runner.lora.layers import LORA
from runner.models import describe as described
from runner.models.describe import Layers, Provider, global_names, named_tensors
from runner.nn.dropout import Dropout
from runner.nn.layer import cost_of, refuse_unsupported, statistics_of, weight_count
from runner.pipeline.model import Model, Tie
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
    numerics: Callable[[ProcessGroups], Numerics] | None = None,
) -> Model:
    """Build this rank's stages. On the meta device it takes no memory and no communication.

    Every rank describes the whole model, which costs no memory, and allocates only its own part.
    Pass `initialize=False` if every weight is about to be loaded, and then call
    `Model.broadcast_weights`. Without `wrap_with_ddp` the model has no gradients, and for
    `inference` it has no fp32 master weights either.
    """
    mesh = mesh.with_numerics(numerics or numerics_of(config))
    layers, pp = described.describe(config, mesh, all_transforms(), provider), mesh.pp.size
    refuse_unsupported(layers, mesh.layout)
    cuts = [
        {name: layers[name] for name in names}
        for names in partition(layers, mesh.layout, config.data.seq_len)
    ]
    names = global_names(layers)
    aliases = {path: names[t] for path, t in named_tensors(layers) if isinstance(t, nn.Parameter)}
    users: dict[str, list[int]] = {}  # the stages that use each tensor
    for index, cut in enumerate(cuts):
        for name in dict.fromkeys(names[tensor] for _, tensor in named_tensors(cut)):
            users.setdefault(name, []).append(index)
    tied = {
        name: mesh.across_stages({index % mesh.pp.size for index in stages})
        for name, stages in users.items()
        if len(stages) > 1
    }
    copy_counts = sorted({placement_of(tensor).copies for tensor in names})
    same_shard = {count: mesh.split_tp(count) for count in copy_counts}

    purpose: Purpose = "inference" if inference else "training" if wrap_with_ddp else "weights"
    engine, moved = DataParallel(config, mesh, purpose), dict[Tensor, Tensor]()
    stages, shards = [], []
    for index in range(mesh.pp.rank, len(cuts), pp):
        cut = cuts[index]
        _key_dropout(cut, config.seed)
        paths = {names[tensor]: path for path, tensor in named_tensors(cut)}
        _take_own_copies(cut, {tensor for _, tensor in named_tensors(cut) if names[tensor] in tied})
        stage = Stage(
            cut,
            last=index == len(cuts) - 1,
            seed=config.seed,
            numerics=mesh.numerics,
            dtype=DTYPES[config.precision.name],
            recompute=config.train.recompute,
        )
        _move_buffers(stage, mesh.device, moved)
        own = dict(named_tensors(cut))
        shared = {own[path] for name, path in paths.items() if name in tied}
        members = members_of((layer.parameters() for layer in stage.layers), shared)
        wrapped, stage.buckets, storage = engine.wrap(stage, members, len(cut))
        stages.append(wrapped)
        for name, path in paths.items():
            tensor, placement = own[path], placement_of(own[path])
            local = storage.get(tensor) or LocalStorage(
                tensor.detach(), None, placement.box, mesh.replicas
            )
            tp_replicas = same_shard[placement.copies] if placement.split else mesh.tp
            first_stage = users[name][0] == index
            shards.append(Shard(name, tensor, local, tp_replicas, first_stage=first_stage))

    if initialize and mesh.device.type != "meta":
        _initialize(shards, config.seed, mesh.tp)
        engine.refresh_weights(frozen_too=True)
        engine.wait_for_weights()
    ties = [
        Tie(
            copies, group, source=len({i % pp for i in users[name] if i % pp < users[name][0] % pp})
        )
        for name, group in tied.items()
        if (copies := [shard for shard in shards if shard.name == name])
    ]
    statistics = statistics_of(layers.values())
    return Model(stages, mesh, shards, ties, engine, statistics, aliases)


def numerics_of(config: Config) -> Callable[[ProcessGroups], Numerics]:
    slices = exact_slices(config)
    return Numerics if slices is None else functools.partial(ExactNumerics, slices=slices)


def describe(config: Config, mesh: Mesh) -> Layers:
    return described.describe(config, mesh, [LORA])


def declared_tensors(config: Config) -> dict[str, Tensor]:
    return described.declared_tensors(config, [LORA])


def whole_tensors(config: Config) -> dict[str, Tensor]:
    return described.whole_tensors(config, [LORA])


def parameter_count(config: Config) -> int:
    """Of the whole model, with frozen parameters, and with tied ones once."""
    layers = describe(config, Mesh(ParallelConfig(), device="meta"))
    return weight_count(nn.ModuleList(layers.values()))


def flops_per_token(config: Config) -> float:
    """Of the forward and backward pass through the whole model, counted as in PaLM's MFU."""
    _, *layers = describe(config, Mesh(ParallelConfig(), device="meta")).values()
    return 6 * sum(cost_of(layer, config.data.seq_len) for layer in layers)


def _key_dropout(layers: Layers, seed: int) -> None:
    for name, layer in layers.items():
        for site, module in layer.named_modules(prefix=name):
            if isinstance(module, Dropout):
                module.key.fill_(key_of(seed, site))


def _take_own_copies(layers: Layers, shared: set[Tensor]) -> None:
    """Give a stage its own copy of each parameter that it shares, even on the same rank."""
    copies = {p: nn.Parameter(p.detach().clone(), p.requires_grad) for p in shared}
    for module in (module for layer in layers.values() for module in layer.modules()):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in copies:
                place(copies[parameter], placement_of(parameter))
                module.register_parameter(name, copies[parameter])


def _move_buffers(module: nn.Module, device: torch.device, moved: dict[Tensor, Tensor]) -> None:
    """Move buffers to `device`. `moved` records them, so that a shared one stays shared."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer not in moved:
                moved[buffer] = buffer.to(device)
            setattr(owner, name, moved[buffer])


def _initialize(shards: Iterable[Shard], seed: int, tp: Group) -> None:
    for shard in shards:
        placement = shard.placement
        if placement.initial is not None and shard.value.numel():
            placement.initialize(shard.value, shard.box, seed, shard.name, tp)
