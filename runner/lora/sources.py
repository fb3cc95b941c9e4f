"""LoRA's weights, as an `Overlay` of two sources: the adapters, and a frozen base under them.

    the keys name                       adapters             base
    any source, and model.lora.rank     Seeded               that source, or else Seeded
    model.lora.adapter, a PEFT folder   PeftAdapter          the named source, or the folder's own
    a checkpoint of adapters            that checkpoint      what its manifest's `BaseRecord` says

`with_adapters` chooses among these while the config is resolved, and `Overlay.fetched` finds the
base before the ranks start. Opening the overlay opens both, and each tensor is read from one.

Checkpoints leave the base out, and record its place and a fingerprint of its weights, which is
compared at every load. A base that another run may prune is kept in RUN/checkpoints/lora_base/.
A PEFT adapter that is more than plain LoRA becomes part of the base, under new adapters.

This module doesn't import torch. `weights.py` has what these sources open.
"""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from runner.checkpoint.finding import UNFINISHED, checkpoints_of
from runner.checkpoint.manifest import TOKENIZER, DamagedError
from runner.config import keys
from runner.config.lora import ADAPTER_KEYS, BaseRecord, LoraConfig, MergedAdapter
from runner.config.migrations import architecture_in
from runner.config.model import SCALING_KEYS
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.sharing import PublicView
from runner.config.task import Purpose
from runner.errors import InputError, RunError, amended, first_invalid
from runner.files import sync
from runner.lora.peft_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PeftFolder,
    is_peft_folder,
    is_peft_repository,
)
from runner.models.huggingface.rotary import write_scaling
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    open_repository,
    without_revision,
)
from runner.weights.selection import named_source, source_at
from runner.weights.source import Weights, WeightSource, gives_other_ids
from runner.weights.sources.lockstep import LockstepCheckpoint, origin_of
from runner.weights.sources.pretrained import Pretrained

if TYPE_CHECKING:
    from runner.data.preprocessing.corpus import Corpus
    from runner.distributed.groups import Group
    from runner.lora.weights import BaseWeights
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKENS = "model.lora.tokens"
KEPT, ADAPTER_SLOT = "lora_base", "adapter"


def with_adapters(named: WeightSource | None, config: Config) -> WeightSource | None:
    """The source that the keys name, as an `Overlay` if it or the config has adapters."""
    lora, origin = config.model.lora, origin_of(named)
    if origin and origin.peek().manifest.base:
        return Overlay(origin.key, origin.path, origin, origin)
    if not (lora.rank or lora.adapter or lora.base) or (origin and origin.is_resumed(config)):
        return named
    under = named or Seeded()
    if lora.adapter is None:
        return Overlay(under.key, under.path, under, Seeded())
    adapter = PeftAdapter("model.lora.adapter", lora.adapter, under)
    return Overlay(adapter.key, adapter.path, under, adapter)


def with_adapter_keys(request: Request) -> Request:
    """A PEFT folder, under whichever key, is `model.lora.adapter`, and names a default base."""
    values = keys.values(request.config)
    for key, is_adapter in (
        ("checkpoint.load", is_peft_folder),
        ("model.pretrained", is_peft_repository),
    ):
        path = values[key]
        if not request.config.model.lora.adapter and isinstance(path, str) and is_adapter(path):
            request = request.moved(key, "model.lora.adapter")
    if request.was_typed("model.lora.adapter"):  # it stands for these keys, and so beats a preset's
        request = replace(request, in_presets=request.in_presets - set(ADAPTER_KEYS))
    config, lora = request.config, request.config.model.lora
    if lora.adapter is None or origin_of(named_source(config)):
        return request
    folder, has_source = PeftFolder(lora.adapter), named_source(config) is not None
    named = lora.base or folder.config().base
    if not has_source and named is None:
        raise folder.error("it names no base; set model.pretrained or checkpoint.load to that")
    names_base = request.was_typed("model.pretrained") or config.checkpoint.load
    beats_preset = named and request.was_typed("model.lora.adapter") and not names_base
    if not has_source or beats_preset:
        return request.replace({"model.pretrained": named})
    return request


def with_moved_base(request: Request) -> Request:
    """Beside a checkpoint of adapters, `model.pretrained` says where their base is now."""
    model, origin = request.config.model, origin_of(named_source(request.config))
    if origin is None or model.lora.base or model.pretrained is None:
        return request
    if (base := origin.peek().manifest.base) is None:
        return request
    saved = base.get("pretrained") or ""
    if model.pretrained == without_revision(saved) or _same_place(model.pretrained, saved):
        return request
    return request.replace({"model.lora.base": model.pretrained})


@dataclass(frozen=True)
class Overlay(WeightSource):
    """`key` and `path` are those of the topmost source that a key names."""

    named: WeightSource  # by the keys: the base, or else a checkpoint of adapters
    adapters: WeightSource
    found_base: "FrozenBase | None" = None  # once fetched

    @property
    def base(self) -> "FrozenBase":
        assert self.found_base is not None, "this task doesn't load weights"
        return self.found_base

    @property
    def top(self) -> WeightSource:
        return self.adapters

    def stack(self) -> list[WeightSource]:
        both = [self.named] if origin_of(self) else [self.named, self.adapters]
        return [source for source in both if not isinstance(source, Seeded)]

    def problems(self, request: Request, settings: Mapping[str, Any]) -> Iterator[str]:
        config, lora, run = request.config, request.config.model.lora, origin_of(self.named)
        yield from self.named.problems(request, settings)
        if run and run.is_resumed(config):  # whose sources must match anyway
            return
        if run and lora.adapter not in (None, settings.get("model.lora.adapter")):
            if origin_of(self):
                yield f"model.lora.adapter and {run.key} both have adapters; set only one"
            elif run.is_continued(config) or config.purpose is Purpose.REPLAY:
                yield (
                    f"{run.key}={run.path} was trained without adapters; to add some, start a "
                    "new run_dir with checkpoint.load"
                )
        if lora.base and not (origin_of(self) or lora.adapter):
            yield (
                "model.lora.base is for adapters whose base has moved; name the base of new "
                "adapters with model.pretrained or checkpoint.load"
            )

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        source = self.named if isinstance(self.adapters, Seeded) else self.adapters
        return source.tokenizer(config)

    def fetched(self, config: Config) -> Self:
        adapters = self.adapters
        if origin := origin_of(self):
            base = _base_of_checkpoint(config, origin)
        elif isinstance(adapters, PeftAdapter):
            base = _base_of_peft(config, adapters.folder, self.named)
            adapters = replace(adapters, base=base.source)
        else:
            base = FrozenBase.at(_record_of(self.named, config), config)
        return replace(self, adapters=adapters, found_base=base)

    def completed(self, config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> Config:
        """`model.lora.tokens` as ids. Those of loaded adapters stay, and a new run may add more."""
        lora, origin = config.model.lora, origin_of(self)
        ids = stored = self._stored_tokens(config)
        if origin is None or (config.purpose.optimizes and not origin.whole_state):
            is_auto = lora.tokens == "auto"
            added = _automatic_tokens(config, tokenizer, corpus) if is_auto else lora.token_ids
            ids = sorted({*stored, *added})
        if lora.tokens != "auto" and lora.token_ids != ids:
            raise InputError(
                f"{keys.spell(TOKENS, lora.tokens)}, but the adapters in {self.path} have "
                f"{keys.spell(TOKENS, stored)}, to which only a new run can add; leave the key out"
            )
        return keys.replace(config, {TOKENS: ids})

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        self.adapters.check(config, transforms)
        self.base.check(config, transforms)

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.lora.weights import OverlaidWeights

        base, adapters = self.base.open(config, ranks), self.adapters.open(config, ranks)
        tokens = self._stored_tokens(config) if origin_of(self) else config.model.lora.token_ids
        keeps = config.purpose is Purpose.TRAIN and ranks.rank == 0
        keep_base = functools.partial(self.base.keep_in, config.run_dir) if keeps else None
        return OverlaidWeights(base, adapters, config, tokens, keep_base)

    def without(self, damage: DamagedError) -> Self:
        adapters, base = self.adapters.without(damage), self.base.without(damage)
        return replace(self, adapters=adapters, found_base=base)

    def merged(self, config: Config) -> tuple[WeightSource, Config]:
        return _Merged(self.key, self.path, self, config), _without_lora(config)

    def write_peft(self, config: Config, folder: Path) -> None:
        """An adapter with which `peft` computes what the trained model does."""
        from runner.lora.peft_tensors import write_adapter

        base = self.base
        if problem := _beyond_an_adapter(config, base):
            raise InputError(
                f"export.format=peft can't record that {problem}; use export.format=hf"
            )
        # It names no base whose place came from the environment.
        views = PublicView(keys.values(config)), PublicView(self._saved_config())
        naming = ("model.pretrained", "model.lora.base")
        is_private = any(view.is_from_environment(key) for view in views for key in naming)
        name, fingerprint = None if is_private else base.record.pretrained, base.fingerprint(config)
        write_adapter(self.adapters, base.source, config, folder, name, fingerprint)
        if base.record.pretrained is None:
            log.info(
                "the adapter names no base, as transformers can't load %s; export that with "
                "export.format=hf, and give the result to PeftModel.from_pretrained",
                base.record,
            )

    def _stored_tokens(self, config: Config) -> list[int]:
        """A checkpoint of format 3 has none."""
        if isinstance(self.adapters, PeftAdapter):
            return self.adapters.folder.token_ids(config.model)
        saved = self._saved_config().get(TOKENS)
        return saved if isinstance(saved, list) else []

    def _saved_config(self) -> dict[str, Any]:
        return origin.peek().manifest.config if (origin := origin_of(self)) else {}


@dataclass(frozen=True)
class _Merged(WeightSource):
    """The weights with which a model without LoRA computes what that of `adapted` does."""

    overlay: Overlay
    adapted: Config

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.lora.weights import MergedWeights

        return MergedWeights(self.overlay.open(self.adapted, ranks), self.adapted)

    def without(self, damage: DamagedError) -> Self:
        return replace(self, overlay=self.overlay.without(damage))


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
        from runner.lora.weights import InitialWeights

        return InitialWeights(config)


@dataclass(frozen=True)
class PeftAdapter(WeightSource):
    """`path` is the folder in `model.lora.adapter`, and `base` the source under it."""

    base: WeightSource

    @property
    def folder(self) -> PeftFolder:
        return PeftFolder(self.path)

    def settings(self, config: Config) -> dict[str, Any]:
        """`config` has the base's keys, which the adapter may change."""
        from runner.tokenizers.files import fetch_tokenizer

        folder, model = self.folder, config.model
        saved = folder.config()
        values = saved.r, saved.alpha, folder.targets(model)
        settings = dict(zip(ADAPTER_KEYS, values, strict=True))
        settings |= folder.architecture(model) | {"model.lora.dropout": saved.lora_dropout}
        if fetch_tokenizer(folder.repository):
            settings["data.tokenizer"] = folder.repository.name
        return settings

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The adapter's own if it has one, which may have other tokens, ends and a template."""
        from runner.tokenizers.chat_template import with_chat_template
        from runner.tokenizers.files import CHAT_TEMPLATE, fetch_tokenizer
        from runner.tokenizers.tokenizer import tokenizer_of

        folder = self.folder
        repository, name = folder.repository, config.data.tokenizer
        if fetch_tokenizer(repository) is None:
            tokenizer, generation = self.base.tokenizer(config)
            if tokenizer and (template := repository.on_disk(CHAT_TEMPLATE)):
                tokenizer = with_chat_template(tokenizer, str(template))
            return tokenizer, generation
        own = tokenizer_of(repository)
        if gives_other_ids(config, own.fingerprint, self.path, repository.name, own.kind):
            raise folder.error(f"data.tokenizer={name} isn't its own tokenizer; leave the key out")
        if repository.find(GENERATION_CONFIG):
            generation = GenerationConfig.read(repository)
        else:
            generation = self._generation_of_base()
        return own, generation.also_ending_at(own.eod) if generation.end_ids else generation

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.lora.peft_tensors import PeftChanges

        if (folder := self.folder).is_plain(config.model):  # `FrozenBase` checks any other
            PeftChanges(folder, config, config).check()

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.lora.peft_tensors import PeftWeights, token_rows_of

        if not (folder := self.folder).is_plain(config.model):
            log.info("merged the adapter %s into its base; training adds plain LoRA", self.path)
            return Seeded().open(config, ranks)
        return PeftWeights(folder, config.model, token_rows_of(self.base, config, ranks))

    def _generation_of_base(self) -> GenerationConfig:
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        if isinstance(self.base, LockstepCheckpoint):
            return load_saved_tokenizer(self.base.peek().folder / TOKENIZER).generation
        if isinstance(self.base, Pretrained):
            with self.base.named_in_errors():
                return GenerationConfig.read(open_repository(self.base.path))
        return GenerationConfig()


@dataclass(frozen=True)
class FrozenBase(WeightSource):
    """The weights of `source`, which must be those that `record` has the fingerprint of, if any."""

    record: BaseRecord
    source: WeightSource
    adapter: PeftFolder | None = None  # that of `record.adapter`
    advice: str = ""  # is added to errors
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
            return cls(
                "model.lora.base", str(record), record, source.fetched(config), adapter, advice
            )

    def settings(self, config: Config) -> dict[str, Any]:
        """The architecture of the base itself, which a run or an adapter may have changed."""
        if origin := origin_of(self.source):
            return architecture_in(origin.peek().manifest.config)
        return self.source.settings(config)

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        from runner.lora.peft_tensors import PeftChanges

        with amended(advice=self.advice):
            self.source.check(own := self._own_config(config), transforms)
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
            stored = self.source.open(own := self._own_config(config), ranks)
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

    def _own_config(self, config: Config) -> Config:
        """The config of the base alone."""
        record = self.record
        changes: dict[str, Any] = {"seed": record.seed, "model.init_std": record.init_std}
        changes["model.pretrained"] = record.pretrained
        if self.adapter:
            own = self.settings(config)
            changes |= {key: own[key] for key in ("model.tied", "model.vocab_size")}
        return keys.replace(_without_lora(config), changes)


def _beyond_an_adapter(config: Config, base: FrozenBase) -> str | None:
    """How the model differs from its base in a way that PEFT's files have no place for."""
    model = config.model
    if base.record.adapter:
        return f"{base.record.adapter.path} is merged into the base"
    if model.lora.token_ids and model.encoder_decoder:
        return "T5's rows of model.lora.tokens were trained"
    own = {key: value for key, value in base.settings(config).items() if key in SCALING_KEYS}
    scaling, in_base = (write_scaling(c.model.rope) for c in (config, keys.replace(config, own)))
    if scaling != in_base:
        return f"the model has the RoPE scaling {json.dumps(scaling)}, unlike {base.record}"
    return None


def _record_of(source: WeightSource, config: Config) -> BaseRecord:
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


def _base_of_checkpoint(config: Config, origin: LockstepCheckpoint) -> FrozenBase:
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


def _base_of_peft(config: Config, folder: PeftFolder, source: WeightSource) -> FrozenBase:
    """Unless `model.lora.base` vouches for it, it must be the base that the adapter was made for.

    Lockstep's exports have its fingerprint. Other adapters have a name: a model of that name is
    compared with it if it is at hand, and otherwise only the names' last parts can be.
    """
    record, place = _record_of(source, config), source.path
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


def _without_lora(config: Config) -> Config:
    return keys.replace(config, {"model.lora": LoraConfig().model_dump()})


def _same_place(one: str, other: str) -> bool:
    return bool(other) and Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _absolute(place: str) -> str:
    """A path that is valid from any folder. A hub id stays as it is."""
    path = Path(place).expanduser()
    return str(path.resolve()) if path.exists() else place


def _automatic_tokens(config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> list[int]:
    """The chat template's tokens, if the run trains on conversations.

    A base may never have seen them. Their rows are then much alike, and no adapter can make it end
    a turn.
    """
    from runner.lora.layers import token_tables
    from runner.models.describe import describe

    if not (config.purpose.optimizes and corpus and corpus.has_conversations):
        return []
    size = config.model.vocabulary
    if not token_tables(describe(config).values(), size):
        return []
    ids = [token for token in template_tokens(tokenizer) if token < size]
    log.info("LoRA also trains the rows of %s", " ".join(map(tokenizer.token_text, ids)))
    return ids


def template_tokens(tokenizer: "Tokenizer") -> list[int]:
    """The added tokens that the chat template spells out, or writes in a short conversation."""
    from runner.tokenizers.chat_template import ChatTemplate
    from runner.tokenizers.messages import Conversation

    template = ChatTemplate(tokenizer)
    source = json.dumps(tokenizer.settings["chat_template"], ensure_ascii=False)
    names = {name for name in tokenizer.control_tokens if re.search(r"\w", name)}
    added = {token: name for name in names if (token := tokenizer.token_id(name)) is not None}
    written = {token for token, name in added.items() if name in source}
    turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]):
        with contextlib.suppress(InputError):  # some templates refuse a system turn
            written |= added.keys() & template.prompt(Conversation(messages))
    return sorted(written | {template.end_of_turn})
