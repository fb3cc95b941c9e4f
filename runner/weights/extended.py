"""Loading weights into a model that has more: `model.new_parameters`, and a larger vocabulary.

`Extended` wraps any source. That is checked against the model without the additions, and never
learns of them:

    a stored tensor           is read as it is
    a new one                 gets the values that it would have in a run from scratch
    a table with more rows    keeps the stored ones, and each new row starts near their mean

With the mean as its row in the head, a new token gets the mean of the old logits. That raises the
loss on old text by at most log(1 + new / old), and far less where the model is confident.
"""

import fnmatch
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from runner.checkpoint.manifest import DamagedError
from runner.checkpoint.tensors import TensorSlice
from runner.config import keys
from runner.config.request import suggest
from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.distributed.placement import overlap, whole, within
from runner.errors import InputError, amended
from runner.models.describe import (
    Layers,
    ModelTransform,
    declared_tensors,
    global_names,
    named_tensors,
    whole_tensors,
)
from runner.weights.readers import InitialWeights
from runner.weights.source import Weights, WeightSource

log = logging.getLogger(__name__)

KEY = "model.new_parameters"
NOISE = 0.01  # how much of its initial values a new row adds to the mean, so that no two are equal
READ_ELEMENTS = 1 << 27  # of a table at a time, for its mean
MOST_LISTED = 4

Transforms = Callable[[], Sequence[ModelTransform]]


def fitted(source: WeightSource, config: Config, transforms: Transforms) -> WeightSource:
    """`source`, extended if the model has more than it does. It refuses weights that don't fit."""
    new = lacking_parameters(source, config)
    extended = Extended.over(source, config, source.vocab_size(config), new, transforms)
    extended.check(config, transforms())
    if extended.new:
        subject = f"{source.key}={source.path}"
        log.info("%s lacks %s, which will be initialized", subject, _some(extended.new))
    if extended.grown:
        sizes = extended.stored_size, config.model.vocabulary
        log.info("the vocabulary grows from %d to %d ids, in %s", *sizes, _some(extended.grown))
    return extended if extended.new or extended.grown else source


def is_named_new(name: str, config: Config) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in config.model.new_parameters)


def matching_parameters(config: Config) -> list[str]:
    """The tensors that `model.new_parameters` names. A glob that matches none is refused."""
    globs = config.model.new_parameters
    names = list(whole_tensors(config)) if globs else []
    for glob in globs:
        if not any(fnmatch.fnmatchcase(name, glob) for name in names):
            hint = suggest(glob, _as_globs(names)) or f"; names look like {_some(names)}"
            raise InputError(f"{KEY}: {glob} matches no parameter{hint}")
    return [name for name in names if is_named_new(name, config)]


def lacking_parameters(source: WeightSource, config: Config) -> list[str]:
    """Those among them that `source` doesn't have."""
    return _lacking(source, config, matching_parameters(config))


@dataclass(frozen=True)
class Extended(WeightSource):
    source: WeightSource
    stored_size: int  # of its vocabulary
    new: tuple[str, ...]  # the tensors that it lacks
    grown: tuple[str, ...]  # those with a row for each id, if the model has more ids
    transforms: Transforms  # which may change initial values

    @classmethod
    def over(
        cls,
        source: WeightSource,
        config: Config,
        stored_size: int | None,
        new: Iterable[str],
        transforms: Transforms = tuple,
    ) -> Self:
        size = min(stored_size or config.model.vocabulary, config.model.vocabulary)
        grows = size < config.model.vocabulary
        grown = _grown_tables(_sized(config, size), config) if grows else []
        return cls(source.key, source.path, source, size, (*new,), (*grown,), transforms)

    @property
    def top(self) -> WeightSource:
        return self.source.top

    def stack(self) -> list[WeightSource]:
        return self.source.stack()

    def locations(self) -> tuple[str, ...]:
        return self.source.locations()

    def without(self, damage: DamagedError) -> Self:
        return replace(self, source=self.source.without(damage))

    def check(self, config: Config, transforms: Sequence[ModelTransform]) -> None:
        own_config = _sized(config, self.stored_size)
        try:
            self.source.check(
                own_config, [*transforms, _without(self.new)] if self.new else transforms
            )
        except InputError as error:
            with amended(advice=_advice(self.source, own_config, self.new)):
                raise error

    def open(self, config: Config, ranks: Group) -> Weights:
        stored = self.source.open(_sized(config, self.stored_size), ranks)
        if not (self.new or self.grown):
            return stored
        declared = declared_tensors(config, self.transforms())
        initial = InitialWeights({n: declared[n] for n in (*self.new, *self.grown)}, config.seed)
        rows = dict.fromkeys(self.grown, self.stored_size)
        return ExtendedWeights(stored, initial, self.new, rows)


class ExtendedWeights(Weights):
    def __init__(
        self, stored: Weights, initial: Weights, new: Collection[str], rows: Mapping[str, int]
    ) -> None:
        """`rows` says how many of each grown table's are `stored`."""
        self.stored, self.initial, self.new, self.rows = stored, initial, new, rows
        self.checkpoint = stored.checkpoint

    def read(self, name: str, part: TensorSlice) -> None:
        if name not in self.rows:
            (self.initial if name in self.new else self.stored).read(name, part)
            return
        shape = (self.rows[name], *part.shape[1:])
        if all(old := overlap(part.box, whole(shape))):
            self.stored.read(name, TensorSlice(part.values[within(old, part.box)], old, shape))
        added = (range(max(shape[0], part.box[0].start), part.box[0].stop), *part.box[1:])
        if all(added):
            noise = torch.zeros([*map(len, added)], dtype=torch.float32)
            if self.initial.holds(name):
                self.initial.read(name, TensorSlice(noise, added, part.shape))
            mean = self._mean_row(name, shape)[within(added[1:], whole(shape[1:]))]
            part.fill_from(mean + NOISE * noise, added)

    def finish(self) -> None:
        self.stored.finish()

    def manifest_fields(self) -> dict[str, Any]:
        return self.stored.manifest_fields()

    def _mean_row(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Summed on the host in one fixed order, so that no layout changes a bit."""
        total, (rows, *others) = np.zeros(shape[1:]), whole(shape)
        height = max(1, READ_ELEMENTS // total.size)
        for top in rows[::height]:
            box = (rows[top : top + height], *others)
            values = torch.empty([*map(len, box)], dtype=torch.float32)
            self.stored.read(name, TensorSlice(values, box, shape))
            total += values.numpy().sum(0, dtype=np.float64)
        return torch.from_numpy(total).div(len(rows)).float()


def _sized(config: Config, vocab_size: int) -> Config:
    return keys.replace(config, {"model.vocab_size": vocab_size})


def _lacking(source: WeightSource, config: Config, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    weights = source.open(config, Group())
    return [name for name in names if not weights.holds(name)]


def _grown_tables(stored: Config, grown: Config) -> list[str]:
    """The tensors whose shape depends on the vocabulary, whatever layer they are in."""
    before, after = whole_tensors(stored), whole_tensors(grown)
    names = [n for n, tensor in before.items() if n in after and tensor.shape != after[n].shape]
    for name in names:
        shapes = [[c.model.vocabulary, *before[name].shape[1:]] for c in (stored, grown)]
        found = [[*tensors[name].shape] for tensors in (before, after)]
        if found != shapes or not before[name].is_floating_point():
            raise InputError(
                f"model.vocab_size={grown.model.vocabulary} would change {name} from {found[0]} "
                f"to {found[1]}, but only weights with one row for each id can grow"
            )
    return names


def _without(names: Collection[str]) -> ModelTransform:
    """Leaves these tensors out of a model that is described only for its names and shapes."""

    def leave_out(layers: Layers, config: Config) -> None:
        name_of = global_names(layers)
        for prefix, layer in layers.items():
            for path, tensor in list(named_tensors({prefix: layer})):
                if name_of[tensor] in names:
                    module, _, attribute = path.removeprefix(f"{prefix}.").rpartition(".")
                    setattr(layer.get_submodule(module), attribute, None)

    return ModelTransform(leave_out)


def _advice(source: WeightSource, config: Config, new: Collection[str]) -> str:
    """The way forward, if a source that doesn't fit lacks further tensors than the `new` ones."""
    try:
        lacking = _lacking(source, config, [n for n in whole_tensors(config) if n not in new])
    except InputError:  # its files can't be read, which the error says already
        return ""
    globs = ",".join(_as_globs(lacking))
    fix = f"add {globs} to {KEY}" if new else f"set '{KEY}=[{globs}]'"
    return f"If the model is meant to add {_some(lacking)}, {fix}" if lacking else ""


def _as_globs(names: Sequence[str]) -> list[str]:
    """`blocks.*.gate` for `blocks.0.gate` and its like."""
    parts = (["*" if part.isdigit() else part for part in name.split(".")] for name in names)
    return list(dict.fromkeys(map(".".join, parts)))


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
