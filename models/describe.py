"""Describing a model: all of its layers, with parameters that have a placement but no memory yet.

    layers = describe(config)                   # {"embedding": ..., "blocks.0": ..., "head": ...}
    placement_of(layers["head"].output.weight)  # shape (vocabulary, hidden), split along dim 0

The provider builds the layers, and then each `ModelTransform` rewrites them. `get_model` goes on to
allocate this rank's part. Whatever only needs names, shapes or costs stops here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.config.parallel import ParallelConfig
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.errors import InputError

Layers = Mapping[str, nn.Module]  # in the order in which they run
Provider = Callable[[ModelConfig, Mesh], Layers]


@dataclass(frozen=True)
class ModelTransform:
    """A feature that converts any model, whose layers know nothing of it.

    `apply` changes the described layers in place, or does nothing if the config doesn't ask for it.
    It may add parameters, change placements, and replace a linear layer's `operator`.
    """

    apply: Callable[[Layers, Config], None]
    order: int = 0  # the lowest is applied first


def describe(
    config: Config,
    mesh: Mesh | None = None,
    transforms: Iterable[ModelTransform] = (),
    provider: Provider | None = None,
) -> Layers:
    """The layers as a rank of `mesh` has them or, without one, unsplit."""
    model, mesh = config.model, mesh or Mesh(ParallelConfig(), device="meta")
    own = model.provider and load_reference("model.provider", model.provider)
    with torch.random.fork_rng(devices=[]):  # for plain PyTorch modules, which fill themselves
        torch.default_generator.manual_seed(config.seed)
        layers = (provider or own or model.family.provider)(model, mesh)  # type: ignore[misc]
    named = isinstance(layers, Mapping) and all(isinstance(m, nn.Module) for m in layers.values())
    if not named or len(layers) < 2:
        raise InputError(
            f"model.provider={model.provider} must return a dict from names to modules, "
            "with the embedding first and the head last"
        )
    _refuse_shared_modules(layers)
    for transform in transforms:
        transform.apply(layers, config)
    return layers


def declared_tensors(
    config: Config, transforms: Iterable[ModelTransform] = ()
) -> dict[str, Tensor]:
    """Each of the model's parameters and persistent buffers once, unsplit, as it is declared."""
    layers = describe(config, transforms=transforms)
    names = global_names(layers)
    return {names[tensor]: tensor for _, tensor in named_tensors(layers)}


def whole_tensors(config: Config, transforms: Iterable[ModelTransform] = ()) -> dict[str, Tensor]:
    """`declared_tensors`, all on the meta device."""
    declared = declared_tensors(config, transforms)
    return {name: tensor.detach().to("meta") for name, tensor in declared.items()}


def named_modules(layers: Layers) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in layers.items():
        yield from layer.named_modules(prefix=name)


def named_tensors(layers: Layers) -> Iterator[tuple[str, Tensor]]:
    """The parameters and persistent buffers of `layers`, under each path that leads to them."""
    for name, layer in layers.items():
        yield from layer.state_dict(prefix=f"{name}.", keep_vars=True).items()


def global_names(layers: Layers) -> dict[Tensor, str]:
    """The names that checkpoints use. A tied tensor is named after its first use."""
    return {tensor: path for path, tensor in reversed(list(named_tensors(layers)))}


def _refuse_shared_modules(layers: Layers) -> None:
    """A module has one stage, one dropout key and one place in a cache. A parameter can be tied."""
    seen: dict[nn.Module, str] = {}
    for path, module in named_modules(layers):
        if seen.setdefault(module, path) != path and [*module.parameters(), *module.buffers()]:
            raise InputError(
                f"{seen[module]} and {path} are one module; give each layer its own, and "
                "share their parameters instead, as in `second.weight = first.weight`"
            )
