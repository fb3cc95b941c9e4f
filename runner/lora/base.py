"""The frozen base under LoRA's adapters: finding it, checking that it is the right one, keeping it.

Checkpoints leave the base out. Their `BaseRecord` has its place and a fingerprint of its weights:

    a new run      records the source that its keys name, and takes the fingerprint as it reads it
                   keeps what another run may prune in RUN/checkpoints/lora_base/
    a later job    opens the kept copy, the recorded place, or `model.lora.base` if it has moved
                   refuses weights with another fingerprint

A PEFT adapter that is more than plain LoRA becomes part of the base, under new adapters.
This module doesn't import torch.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from runner.checkpoint.finding import UNFINISHED, checkpoints_of
from runner.checkpoint.manifest import DamagedError
from runner.config import keys
from runner.config.lora import BaseRecord, LoraConfig, MergedAdapter
from runner.config.migrations import architecture_in
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError, RunError, amended, first_invalid
from runner.files import sync
from runner.lora.peft_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftFolder, is_peft_folder
from runner.tokenizers.repository import MODEL_CONFIG, open_repository, without_revision
from runner.weights.selection import source_at
from runner.weights.source import Weights, WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint, origin_of
from runner.weights.sources.pretrained import Pretrained

if TYPE_CHECKING:
    from runner.distributed.groups import Group
    from runner.lora.weights import BaseWeights
    from runner.models.describe import ModelTransform

KEPT, ADAPTER_SLOT = "lora_base", "adapter"


@dataclass(frozen=True)
class Seeded(WeightSource):
    """The weights that `get_model` would initialize: new adapters, or an untrained base."""

    key: str = "seed"
    path: str = ""

    def problems(self, request: Request, settings: Mapping[str, Any]) -> Iterator[str]:
        return iter(())

    def locations(self) -> tuple[str, ...]:
        return ()

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.lora.layers import LORA
        from runner.models.describe import declared_tensors
        from runner.weights.readers import InitialWeights

        return InitialWeights(declared_tensors(config, [LORA]), config.seed)


@dataclass(frozen=True)
class FrozenBase(WeightSource):
    """The weights of `source`, which must be those that `record` has the fingerprint of, if any."""

    record: BaseRecord
    source: WeightSource
    adapter: PeftFolder | None = None  # that of `record.adapter`
    advice: str = ""  # is added to errors
    stored_size: int | None = None  # of the vocabulary of `source`
    same_as: str | None = None  # a folder whose weights it must have

    @classmethod
    def at(
        cls,
        record: BaseRecord,
        config: Config,
        kept_in: Sequence[Path] = (),
        advice: str = "",
        moved: bool = False,
    ) -> Self:
        """The base that `record` locates, or its copy in a folder of checkpoints in `kept_in`.

        If the user says that it has `moved`, the copy isn't used, and may be what is damaged.
        """

        def found(slot: str, place: str) -> str:
            copies = (_kept_folder(folder, slot, place) for folder in kept_in)
            return next((str(copy) for copy in copies if copy.is_dir()), place)

        adapter = PeftFolder(found(ADAPTER_SLOT, record.adapter.path)) if record.adapter else None
        source: WeightSource = Seeded()
        with amended(advice=advice):
            if record.pretrained is not None:
                source = Pretrained("model.pretrained", record.pretrained)
            elif record.load:
                places = [found(str(index), place) for index, place in enumerate(record.load)]
                source = source_at(record.load if moved else places, record.weights)
                locations = list(source.locations())  # fails if there is no checkpoint
                if moved:  # to a place that may be a run, and not yet its checkpoint
                    record = record.model_copy(update={"load": locations})
            source = source.fetched(config)
            size = source.vocab_size(config)
            return cls("model.lora.base", str(record), record, source, adapter, advice, size)

    def settings(self, config: Config) -> dict[str, Any]:
        """The architecture of the base itself, which a run or an adapter may have changed."""
        if origin := origin_of(self.source):
            return architecture_in(origin.peek().manifest.config)
        return self.source.settings(config)

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.lora.layers import BASE_ALONE
        from runner.lora.peft_tensors import PeftChanges

        with amended(advice=self.advice):
            self._extended(own := self._own_config(config)).check(own, [*transforms, BASE_ALONE])
            if self.adapter and self.record.adapter:
                if self.adapter.digest() != self.record.adapter.digest:
                    raise self.adapter.error("it has changed since it was merged into the base")
                PeftChanges(self.adapter, config, own).check()
            if self.same_as is not None:
                other = FrozenBase.at(_moved(self.record, self.same_as), config)
                other.check(config, transforms)
                if other.fingerprint(config) != replace(self, advice="").fingerprint(config):
                    raise InputError(f"{self.record} is another base: its weights differ")

    def open(self, config: Config, ranks: "Group") -> "BaseWeights":
        from runner.lora.peft_tensors import PeftChanges
        from runner.lora.weights import BaseWeights

        with amended(advice=self.advice):
            stored = self._extended(own := self._own_config(config)).open(own, ranks)
        changes = PeftChanges(self.adapter, config, own) if self.adapter else None
        return BaseWeights(stored, changes, self.record, self.advice, config, ranks)

    def without(self, damage: DamagedError) -> Self:
        return replace(self, source=self.source.without(damage))

    def fingerprint(self, config: Config) -> str:
        """Read and check all the weights in this process, one at a time."""
        from runner.distributed.groups import Group
        from runner.models.describe import whole_tensors
        from runner.weights.readers import read_whole

        for attempt in self.attempts(config, Group()):
            with attempt as weights:
                for name, tensor in whole_tensors(config).items():
                    read_whole(weights, name, tensor.shape, tensor.dtype)
        return str(weights.manifest_fields()["base"]["fingerprint"])

    def keep_in(self, run_dir: str) -> None:
        """Keep with the run what another run may prune: checkpoints, and a merged adapter."""
        checkpoints, record = checkpoints_of(run_dir), self.record
        for index, place in enumerate(self.source.locations() if record.load else ()):
            _keep(Path(place), _kept_folder(checkpoints, str(index), record.load[index]))
        if self.adapter and record.adapter:
            target = _kept_folder(checkpoints, ADAPTER_SLOT, record.adapter.path)
            _keep(self.adapter.repository.folder, target, only=(ADAPTER_CONFIG, ADAPTER_WEIGHTS))

    def _extended(self, own_config: Config) -> WeightSource:
        """The rows of a grown vocabulary are part of the base, as they follow from its seed."""
        from runner.weights.extended import Extended, matching_parameters

        new = matching_parameters(own_config)
        return Extended.over(self.source, own_config, self.stored_size, new)

    def _own_config(self, config: Config) -> Config:
        """The config of the base alone."""
        record = self.record
        changes: dict[str, Any] = {"seed": record.seed, "model.init_std": record.init_std}
        changes["model.pretrained"] = record.pretrained
        if self.adapter:
            own = self.settings(config)
            changes |= {key: own[key] for key in ("model.tied", "model.vocab_size")}
        return keys.replace(without_lora(config), changes)


def base_of_checkpoint(config: Config, origin: LockstepCheckpoint) -> FrozenBase:
    checkpoint, place = origin.peek(), config.model.lora.base
    try:
        saved = BaseRecord.model_validate(checkpoint.manifest.base)
    except ValidationError as error:
        *_, problem = first_invalid(error)
        raise InputError(f"{checkpoint.folder} has an invalid base: {problem}") from error
    advice = (
        "The checkpoint holds only adapters, and needs the base that they were trained on, which "
        f"was {saved}; if that has moved, set model.lora.base to its new place"
    )
    # The checkpoint may have been copied out of its run.
    in_run = checkpoints_of(str(checkpoint.manifest.config.get("run_dir")))
    record, kept_in = _moved(saved, place) if place else saved, [checkpoint.folder.parent, in_run]
    return FrozenBase.at(record, config, kept_in, advice, moved=bool(place))


def base_of_peft(config: Config, folder: PeftFolder, source: WeightSource) -> FrozenBase:
    """Unless `model.lora.base` vouches for it, it must be the base that the adapter was made for.

    Lockstep's exports have its fingerprint. Other adapters have a name: a model of that name is
    compared with it if it is at hand, and otherwise only the names' last parts can be.
    """
    record, place = record_of(source, config), source.path
    if is_peft_folder(place) and PeftFolder(place).saved().keys() - folder.saved().keys():
        raise folder.error(  # in PEFT, it would replace that one only in the modules that both have
            f"its base {place} holds an adapter of other modules; merge that with task=export"
        )
    if not folder.is_plain(config.model):
        merged = MergedAdapter(path=_absolute(folder.path), digest=folder.digest())
        record = record.model_copy(update={"adapter": merged})
    named, expected = folder.config().base, folder.base_fingerprint()
    if (vouched := config.model.lora.base) is not None:
        if len({without_revision(_absolute(each)) for each in (vouched, place)}) > 1:
            raise InputError(f"model.lora.base={vouched}, but the base is given as {place}")
        return FrozenBase.at(record, config)
    advice = (
        f"{folder.path} was made for {named or 'another base'}; to apply it to this one all the "
        f"same, add model.lora.base={place}"
    )
    if expected is not None:
        record = record.model_copy(update={"fingerprint": expected})
        return FrozenBase.at(record, config, advice=advice)
    if named is None or _absolute(named) == record.pretrained:
        return FrozenBase.at(record, config)
    if Path(named).expanduser().is_dir():
        return replace(FrozenBase.at(record, config), same_as=named, advice=advice)
    if not _has_same_name(str(record), named):
        raise InputError(f"{record} can't be told to be the adapter's base. {advice}")
    return FrozenBase.at(record, config)


def without_lora(config: Config) -> Config:
    """`train.freeze` goes too, as its globs may name adapters."""
    return keys.replace(config, {"model.lora": LoraConfig().model_dump(), "train.freeze": []})


def record_of(source: WeightSource, config: Config) -> BaseRecord:
    places = [*map(_absolute, source.locations())]
    return BaseRecord(
        pretrained=places[0] if isinstance(source, Pretrained) else None,
        load=[] if isinstance(source, Pretrained) else places,
        weights=config.checkpoint.weights,
        seed=config.seed,
        init_std=config.model.init_std,
    )


def _moved(record: BaseRecord, place: str) -> BaseRecord:
    """`place` may be of another kind, such as the export of what was a checkpoint."""
    path, place = Path(place).expanduser(), _absolute(place)
    is_pretrained = (path / MODEL_CONFIG).exists() if path.exists() else record.pretrained
    pretrained, load = (place, []) if is_pretrained else (None, [place])
    return record.model_copy(update={"pretrained": pretrained, "load": load})


def _has_same_name(place: str, named: str) -> bool:
    """Whether both end alike, as a hub id does with its download. A revision must match too."""
    name, given = without_revision(named), without_revision(place)
    if name == given and named != name:
        return open_repository(named).name == open_repository(place).name

    def model_name(path: str) -> str:
        """In the hub's cache, a model is in models--OWNER--NAME/snapshots/COMMIT."""
        return Path(path.partition("/snapshots/")[0]).name.rpartition("--")[2].lower()

    return model_name(name) == model_name(given)


def _kept_folder(checkpoints: Path, slot: str, place: str) -> Path:
    """Where the folder at `place` is kept. `slot` tells apart the several folders of one base."""
    return checkpoints / KEPT / slot / Path(place).name


def _keep(source: Path, target: Path, only: Collection[str] | None = None) -> None:
    """Link the folder `source` to `target`, or copy `only` some of its files, atomically.

    A checkpoint is never changed in place, so hard links will do, and they take no space.
    """
    if source.resolve() == target.resolve():
        return
    slot = target.parent
    unfinished = slot.with_name(f".{slot.name}{UNFINISHED}")
    try:
        shutil.rmtree(unfinished, ignore_errors=True)
        if only is None:
            shutil.copytree(source, unfinished / target.name, copy_function=_link_or_copy)
        else:
            (unfinished / target.name).mkdir(parents=True)
            for name in only:
                shutil.copyfile(source / name, unfinished / target.name / name)
        for path in (*unfinished.rglob("*"), unfinished):
            sync(path)
        shutil.rmtree(slot, ignore_errors=True)  # what an earlier start kept
        unfinished.rename(slot)
        sync(slot.parent)
    except OSError as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise RunError(f"LoRA's base {source} can't be kept in {target}: {error}") from error


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)


def _absolute(place: str) -> str:
    """A path that is valid from any folder. A hub id stays as it is."""
    path = Path(place).expanduser()
    return str(path.resolve()) if path.exists() else place
