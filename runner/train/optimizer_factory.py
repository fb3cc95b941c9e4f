"""From the `optim.*` keys to a `torch.optim.Optimizer`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from runner.config.optim import BUILT_IN_OPTIMIZERS, OptimConfig
from runner.config.references import load_reference
from runner.config.request import suggest
from runner.distributed.whole_matrices import WholeMatrices
from runner.errors import InputError
from runner.train.muon import Muon

WHOLE_MATRICES = "whole_matrices"  # a user's function asks for them by having this parameter


def wants_whole_matrices(config: OptimConfig) -> bool:
    if config.name in BUILT_IN_OPTIMIZERS:
        return config.name == "muon"
    build = load_reference("optim.name", config.name)
    return WHOLE_MATRICES in inspect.signature(build).parameters


def build_optimizer(
    groups: list[dict[str, Any]],
    config: OptimConfig,
    matrices: WholeMatrices | None = None,
    *,
    exact: bool = False,
) -> torch.optim.Optimizer:
    """`exact` avoids fused AdamW, which rounds differently at the end of a tensor."""
    if config.name == "sgd":
        return _stock(torch.optim.SGD, groups, config, momentum=config.momentum, foreach=True)
    adamw = {"betas": config.betas, "eps": config.eps, "fused": not exact, "foreach": exact}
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
    asked = {WHOLE_MATRICES: matrices} if wants_whole_matrices(config) else {}
    optimizer = build(groups, config, **asked)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optim.name={config.name} must return a torch.optim.Optimizer")
    return optimizer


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
    for name in ("betas", "eps", "momentum") if config.honor_settings else ():
        value = getattr(config, name)
        if name in arguments and isinstance(arguments[name].default, tuple) == isinstance(
            value, tuple
        ):
            settings[name] = value
        elif value != OptimConfig.model_fields[name].default:
            raise InputError(f"optim.name={config.name} takes no optim.{name}; leave that key out")
    return settings
