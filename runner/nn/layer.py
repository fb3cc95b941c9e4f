"""`Layer`: what a module declares to the trainer, the pipeline and the decoder.

Any module at any depth of a model may be a `Layer`. In the order of a run:

    unsupported     building the model refuses these kinds of parallelism, with the reason
    cost            balances the pipeline's stages, and counts the FLOPs
    statistics      the names that `forward` may pass to `batch.record`
    precompute      runs before each compiled forward pass
    after_step      runs after each optimizer step, with what `forward` passed to `batch.count`
    prepack         runs once before decoding with weights that no longer change

A layer gets its decoding cache by asking `batch.cache` for it (see `nn/cache.py`). For example:

    class Recurrence(Layer):
        unsupported = {"cp": "each token needs the state that the one before left"}

        def cost(self, length):
            return weight_count(self) + self.width

A plain `nn.Module` gets the defaults, but may have a `cost` or `statistics` attribute. The
functions below are the only code that reads declarations.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from runner.config.parallel import ParallelConfig
from runner.distributed.groups import Group
from runner.distributed.placement import placement_of
from runner.errors import InputError
from runner.nn.batch import Batch, Record

Parallelism = Literal["tp", "sequence_parallel", "cp", "ep", "pp"]


class Layer(nn.Module):
    """A module with declarations. Each has a default, so override only those that apply."""

    unsupported: Mapping[Parallelism, str] = {}  # the reason, by `parallel.*` key
    statistics: Sequence[str] = ()
    begins_decoder = False  # the stage `parallel.split_rank` starts with this layer

    def cost(self, length: int) -> float:
        """Multiply-adds per token in a sequence of `length`, on all ranks together."""
        return _cost_by_weights(self, length)

    def precompute(self, batch: Batch) -> object:
        """Fill `batch.memo` with what several layers share, outside their compiled graphs."""

    def after_step(self, counts: Tensor | None) -> None:
        """Update buffers after an optimizer step. A skipped step doesn't call it.

        `counts` is the sum over the global batch of what this layer passed to `batch.count`.
        """

    def prepack(self, dtype: torch.dtype) -> None:
        """Rearrange weights for decoding in `dtype`. They will never change again."""


class UnsupportedLayoutError(InputError):
    """A layer lists one of the layout's kinds of parallelism in `unsupported`."""


def cost_of(module: nn.Module, length: int) -> float:
    """`module.cost`, a number or a method of the length, or else its parameter count."""
    if (cost := getattr(module, "cost", None)) is None:
        return _cost_by_weights(module, length)
    return float(cost(length) if callable(cost) else cost)


def weight_count(module: nn.Module, recurse: bool = True) -> int:
    """The elements of `module`'s parameters, on all ranks together."""
    return sum(math.prod(placement_of(p).shape) for p in module.parameters(recurse))


def statistics_of(roots: Iterable[nn.Module]) -> list[str]:
    """The names that any module in `roots` may record."""
    modules = (module for root in roots for module in root.modules())
    return sorted({name for module in modules for name in getattr(module, "statistics", ())})


def layers_in(roots: Iterable[nn.Module]) -> Iterator[Layer]:
    """Each `Layer` in `roots`, at any depth."""
    return (module for root in roots for module in root.modules() if isinstance(module, Layer))


def refuse_unsupported(layers: Mapping[str, nn.Module], layout: ParallelConfig) -> None:
    """Raise if any module of the named `layers` can't run on `layout`."""
    for name, root in layers.items():
        for path, module in root.named_modules(prefix=name):
            for key, reason in module.unsupported.items() if isinstance(module, Layer) else ():
                if (value := getattr(layout, key)) is True or value > 1:
                    raise UnsupportedLayoutError(
                        f"{path} doesn't support parallel.{key}={str(value).lower()}: {reason}; "
                        f"try parallel.{key}={'false' if value is True else 1}"
                    )


class AfterStep:
    """Calls `after_step` on a rank's layers, with one all-reduce over `replicas` and no host sync.

    Counts are integers, so their sums are the same on any layout.
    """

    def __init__(self, roots: Iterable[nn.Module], replicas: Group) -> None:
        self._replicas = replicas
        self._counts: dict[Layer, list[Tensor]] = {
            layer: []
            for layer in layers_in(roots)
            if type(layer).after_step is not Layer.after_step
        }

    def take_counts(self, records: Iterable[Record]) -> list[tuple[str, Tensor]]:
        """Keep the counts among a step's `records`, and return the statistics."""
        self._counts, statistics = {layer: [] for layer in self._counts}, []
        for key, value in records:
            if isinstance(key, str):
                statistics.append((key, value))
            elif isinstance(key, Layer) and key in self._counts:
                self._counts[key].append(value)
        return statistics

    @torch.no_grad()
    def __call__(self) -> None:
        sums = {layer: torch.stack(own).sum(0) for layer, own in self._counts.items() if own}
        if sums and self._replicas.size > 1:
            flat = self._replicas.all_reduce_(torch.cat([s.flatten() for s in sums.values()]))
            totals = flat.split([s.numel() for s in sums.values()])
            sums = {layer: t.view_as(s) for (layer, s), t in zip(sums.items(), totals, strict=True)}
        for layer in self._counts:
            layer.after_step(sums.get(layer))


def _cost_by_weights(module: nn.Module, length: int) -> float:
    own = weight_count(module, recurse=False)
    return own + sum(cost_of(child, length) for child in module.children())
