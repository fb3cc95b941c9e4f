"""The frozen base under LoRA's adapters: finding it, and checking that it is the right one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from runner.config import keys
from runner.config.lora import BaseRecord, LoraConfig
from runner.config.schema import Config
from runner.data.tokenizers.repository import MODEL_CONFIG
from runner.errors import InputError
from runner.job.sources.adapters import NewAdapters
from runner.job.sources.pretrained import Pretrained
from runner.job.sources.saved import Origin
from runner.job.sources.seeded import Seeded
from runner.job.sources.selection import source_at
from runner.job.sources.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.parallel.mesh import Group


@dataclass(frozen=True)
class Base:
    record: BaseRecord  # where it is now, with the fingerprint that it must have, if any
    source: WeightSource
    trained_on: str = ""  # where it was, for messages

    @classmethod
    def at(cls, record: BaseRecord, trained_on: str = "") -> Self:
        """The base that `record` locates, downloaded if need be."""
        source: WeightSource = Seeded()
        if record.pretrained is not None:
            source = Pretrained("model.pretrained", record.pretrained)
        elif record.load:
            source = source_at(record.load, record.weights)
        base = cls(record, source, trained_on)
        with base._explaining():
            if isinstance(source, Origin):
                source.peek()
            return replace(base, source=source.fetched())

    def check(self, config: Config) -> None:
        with self._explaining():
            self.source.check(self._config(config))

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> BaseRecord:
        """As `WeightSource.load`. On all `ranks` together, `use` must read each element once."""
        from runner.assembly import declared_tensors
        from runner.checkpoint.fingerprint import FingerprintedWeights, fingerprint_of
        from runner.parallel.placement import placement_of

        frozen = {name for name, t in declared_tensors(config).items() if placement_of(t).base}
        checksums: dict[str, int] = {}
        with self._explaining():
            self.source.load(
                self._config(config),
                ranks,
                lambda weights: use(FingerprintedWeights(weights, frozen, checksums)),
            )
            found = fingerprint_of(checksums.values(), ranks)
            if (expected := self.record.fingerprint) not in (None, found):
                raise InputError(
                    f"{self.record} is another base: the fingerprint of its weights is {found}, "
                    f"not {expected}"
                )
        return self.record.model_copy(update={"fingerprint": found})

    def fingerprint(self, config: Config) -> str:
        """Read and check all the weights in this process, one at a time."""
        import torch

        from runner.assembly import whole_tensors
        from runner.checkpoint.tensors import Part
        from runner.parallel.mesh import Group
        from runner.parallel.placement import whole

        def read_all(weights: "Weights") -> None:
            for name, tensor in whole_tensors(without_lora(config)).items():
                values = torch.empty_like(tensor, device="cpu")
                weights.read(name, Part(values, whole(tensor.shape), tuple(tensor.shape)))

        return str(self.load(config, Group(), read_all).fingerprint)

    def _config(self, config: Config) -> Config:
        record = self.record
        made_with = {"seed": record.seed, "model.init_std": record.init_std}
        return keys.replace(
            without_lora(config), made_with | {"model.pretrained": record.pretrained}
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.trained_on:
                raise
            raise InputError(
                f"{error}. The checkpoint holds only adapters, and needs the base that they were "
                f"trained on, which was {self.trained_on}; if that has moved, set "
                "model.lora.base to its new place"
            ) from error


def base_of(config: Config, adapters: WeightSource | None) -> Base | None:
    """The base that a job with the source `adapters` needs, if it uses LoRA."""
    if isinstance(adapters, Origin) and (saved := adapters.peek().manifest.base):
        return Base.at(_moved(saved, config.model.lora.base), trained_on=str(saved))
    if not isinstance(adapters, NewAdapters):
        return None
    base = adapters.base
    places = [*map(absolute, base.locations())]
    record = BaseRecord(
        pretrained=places[0] if isinstance(base, Pretrained) else None,
        load=[] if isinstance(base, Pretrained) else places,
        weights=config.checkpoint.weights,
        seed=config.seed,
        init_std=config.model.init_std,
    )
    return Base.at(record)


def without_lora(config: Config) -> Config:
    return keys.replace(config, {"model.lora": LoraConfig().model_dump()})


def _moved(record: BaseRecord, place: str | None) -> BaseRecord:
    """`place` may be of another kind, such as the export of what was a checkpoint."""
    if place is None:
        return record
    path, place = Path(place).expanduser(), absolute(place)
    is_pretrained = (path / MODEL_CONFIG).exists() if path.exists() else record.pretrained
    changes = (
        {"pretrained": place, "load": []}
        if is_pretrained
        else {"pretrained": None, "load": [place]}
    )
    return record.model_copy(update=changes)


def absolute(place: str) -> str:
    """A path that is valid from any folder. A hub id stays as it is."""
    path = Path(place).expanduser()
    return str(path.resolve()) if path.exists() else place
