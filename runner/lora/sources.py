"""`model.lora.tokens`: the tokens whose rows a LoRA run trains.

A base model may never have seen the tokens of a chat template. Their rows are then much alike, and
no adapter can make it end a turn.

Adapters that no checkpoint of Lockstep's holds: new ones, or those in a PEFT folder.

A base with its adapters merged in.

A LoRA run's own copy of a base that another run may prune.

It lies beside the run's checkpoints, and so moves with them. A checkpoint is never changed in
place, so hard links will do for one, and take no space while the original exists.

The frozen base under LoRA's adapters: finding it, checking that it is the right one, keeping it.

A `BaseRecord` says where the base was when a run began. A later job looks first for the copy that
the run kept (`checkpoint/kept_base.py`), and either way compares the weights' fingerprint.
"""

import contextlib
import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.checkpoint.finding import UNFINISHED, Checkpoint, checkpoints_of
from runner.checkpoint.manifest import TOKENIZER
from runner.config import keys
from runner.config.lora import ADAPTER_KEYS, BaseRecord, LoraConfig, MergedAdapter
from runner.config.model import ModelConfig
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.errors import InputError, RunError
from runner.files import sync
from runner.job.selection import source_at, source_of
from runner.lora.peft_folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PeftFolder,
    is_peft_folder,
)
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    open_repository,
    without_revision,
)
from runner.weights.seeded import InitialWeights, Seeded
from runner.weights.source import WeightSource
from runner.weights.sources.lockstep import LockstepCheckpoint, architecture_of
from runner.weights.sources.pretrained import Pretrained, open_pretrained

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.checkpoint.tensors import TensorSlice
    from runner.data.preprocessing.corpus import Corpus
    from runner.distributed.mesh import Group
    from runner.lora.peft_tensors import PeftChanges
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def source_with_adapters(config: Config) -> WeightSource | None:
    """`source_of`, which under LoRA becomes the base, unless it is a checkpoint of adapters."""
    source, lora = source_of(config), config.model.lora
    if not lora.rank or (isinstance(source, LockstepCheckpoint) and source.peek().manifest.base):
        return source
    base = source or Seeded()
    if lora.adapter is None:
        return NewAdapters(base.key, base.path, base)
    return PeftAdapter("model.lora.adapter", lora.adapter, base)


def adapter_settings(path: str, model: ModelConfig) -> dict[str, Any]:
    """What the PEFT folder at `path` says about config keys, on a base that is a `model`."""
    from runner.tokenizers.files import fetch_tokenizer

    folder = PeftFolder(path)
    config = folder.config()
    modules = [module for parts in folder.modules(model).values() for module in parts]
    targets = _globs(modules, model) or ["*"]
    settings = dict(zip(ADAPTER_KEYS, (config.r, config.alpha, targets), strict=True))
    settings |= folder.architecture(model) | {"model.lora.dropout": config.lora_dropout}
    if fetch_tokenizer(folder.repository):
        settings["data.tokenizer"] = folder.repository.name
    return settings


def _globs(modules: list[str], model: ModelConfig) -> list[str]:
    """Name `modules`, with one glob for those that are adapted in every block."""
    globs = [re.sub(r"\.\d+\.", ".*.", module, count=1) for module in modules]
    counts, blocks = Counter(globs), {"decoder": model.decoder_blocks}
    names: Iterable[str] = (
        glob if counts[glob] == blocks.get(glob.partition(".")[0], model.layers) else module
        for module, glob in zip(modules, globs, strict=True)
    )
    return list(dict.fromkeys(names))


@dataclass(frozen=True)
class NewAdapters(WeightSource):
    """Its weights fill the adapters, and leave other tensors as `base` has filled them."""

    base: WeightSource

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        return self.base.tokenizer(config)

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.assembly import declared_tensors

        use(_InitialAdapters(declared_tensors(config), config.seed))


class _InitialAdapters(InitialWeights):
    def read(self, name: str, part: "TensorSlice") -> None:
        from runner.lora.layers import is_adapter

        if is_adapter(name):
            super().read(name, part)


@dataclass(frozen=True)
class PeftAdapter(NewAdapters):
    """`path` is the folder in `model.lora.adapter`.

    One that isn't plain LoRA becomes part of the `Base`, and the adapters on that are new.
    """

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The adapter's own if it has one, which may have other tokens, ends and a template."""
        from runner.data.preprocessing.corpus import choose_tokenizer
        from runner.tokenizers.chat_template import with_chat_template
        from runner.tokenizers.files import CHAT_TEMPLATE, fetch_tokenizer
        from runner.tokenizers.tokenizer import tokenizer_of

        folder = PeftFolder(self.path)
        repository, name = folder.repository, config.data.tokenizer
        if fetch_tokenizer(repository) is None:
            tokenizer, generation = self.base.tokenizer(config)
            if tokenizer and (template := repository.on_disk(CHAT_TEMPLATE)):
                tokenizer = with_chat_template(tokenizer, str(template))
            return tokenizer, generation
        own = tokenizer_of(repository)
        is_named = name in (self.path, repository.name, own.kind)
        if not is_named and choose_tokenizer(config.data).fingerprint != own.fingerprint:
            raise folder.error(f"data.tokenizer={name} isn't its own tokenizer; leave the key out")
        if repository.find(GENERATION_CONFIG):
            generation = GenerationConfig.read(repository)
        else:
            generation = self._generation_of_base()
        return own, generation.also_ending_at(own.eod) if generation.end_ids else generation

    def fetched(self) -> Self:
        return replace(self, base=self.base.fetched())

    def check(self, config: Config) -> None:
        from runner.assembly import whole_tensors
        from runner.lora.peft_tensors import as_peft_has_them

        folder, model = PeftFolder(self.path), config.model
        if not folder.is_plain(model):
            return  # `Base` checks it
        factors = as_peft_has_them(model, whole_tensors(config))
        expected = {name: list(tensor.shape) for name, tensor in factors}
        for saved in folder.tables(model).values():
            ids = folder.config().token_indices(saved.module)
            expected[saved.tensors["token_rows"]] = [len(ids), model.hidden]
        shapes = folder.shapes()
        for name, shape in expected.items():
            if name not in shapes:
                raise folder.error(f"it lacks {name}")
            if shapes[name] != shape:
                raise folder.error(f"{name} has shape {shapes[name]}, but {shape} on this base")

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.lora.peft_tensors import PeftWeights

        folder = PeftFolder(self.path)
        if folder.is_plain(config.model):
            use(PeftWeights(folder, config.model, base_token_rows(self.base, config, ranks)))
            log.info("loaded the adapter %s", self.path)
        else:
            super().load(config, ranks, use)
            log.info("merged the adapter %s into its base; training adds plain LoRA", self.path)

    def _generation_of_base(self) -> GenerationConfig:
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        if isinstance(self.base, LockstepCheckpoint):
            return load_saved_tokenizer(self.base.peek().folder / TOKENIZER).generation
        if isinstance(self.base, Pretrained):
            with open_pretrained(self.base.path) as repository:
                return GenerationConfig.read(repository)
        return GenerationConfig()


def base_token_rows(base: WeightSource, config: Config, ranks: "Group") -> "dict[str, Tensor]":
    """`token_rows_of` the weights of `base`."""
    from runner.lora.peft_tensors import token_rows_of

    rows: dict[str, Tensor] = {}
    if config.model.lora.token_ids:
        base.load(config, ranks, lambda weights: rows.update(token_rows_of(config.model, weights)))
    return rows


KEPT = "lora_base"


def kept_folder(checkpoints: Path, slot: str, place: str) -> Path:
    """Where the folder at `place` is kept. `slot` tells apart the several folders of one base."""
    return checkpoints / KEPT / slot / Path(place).name


def keep(source: Path, target: Path, only: Collection[str] | None = None) -> None:
    """Link the folder `source` to `target`, or copy `only` some of its files, atomically."""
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


ADAPTER_SLOT = "adapter"


@dataclass(frozen=True)
class Base:
    record: BaseRecord  # with the fingerprint that it must have, if any
    source: WeightSource
    adapter: PeftFolder | None = None  # that of `record.adapter`
    advice: str = ""  # is added to errors
    same_as: str | None = None  # a folder whose weights it must have

    @classmethod
    def at(
        cls, record: BaseRecord, kept_in: Sequence[Path] = (), advice: str = "", moved: bool = False
    ) -> Self:
        """The base that `record` locates, or its copy in a folder of checkpoints in `kept_in`.

        If the user says that it has `moved`, the copy isn't used, and may be what is damaged.
        """

        def found(slot: str, place: str) -> str:
            copies = (kept_folder(folder, slot, place) for folder in kept_in)
            return next((str(copy) for copy in copies if copy.is_dir()), place)

        adapter = PeftFolder(found(ADAPTER_SLOT, record.adapter.path)) if record.adapter else None
        base = cls(record, Seeded(), adapter, advice)
        with base._explaining():
            source: WeightSource = base.source
            if record.pretrained is not None:
                source = Pretrained("model.pretrained", record.pretrained)
            elif record.load:
                places = [found(str(index), place) for index, place in enumerate(record.load)]
                source = source_at(record.load if moved else places, record.weights)
                if moved:  # to a place that may be a run, and not yet its checkpoint
                    record = record.model_copy(update={"load": list(source.locations())})
                if isinstance(source, LockstepCheckpoint):
                    source.peek()
            return replace(base, record=record, source=source.fetched())

    def architecture(self, config: Config) -> dict[str, Any]:
        """The keys of the base itself, which a run or an adapter may have changed."""
        if isinstance(self.source, LockstepCheckpoint):
            return architecture_of(self.source.peek())
        return self.source.settings(config)

    def check(self, config: Config) -> None:
        with self._explaining():
            self.source.check(self._config(config))
            if self.adapter and self.record.adapter:
                if self.adapter.digest() != self.record.adapter.digest:
                    raise self.adapter.error("it has changed since it was merged into the base")
                self._changes(self.adapter, config).check()
            if self.same_as is not None:
                self._compare_with(self.same_as, config)

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> BaseRecord:
        """As `WeightSource.load`. On all `ranks` together, `use` must read each element once."""
        from runner.assembly import declared_tensors
        from runner.distributed.placement import placement_of
        from runner.lora.peft_tensors import PeftMergedWeights
        from runner.lora.weights import FingerprintedWeights, fingerprint_of

        frozen = {
            name for name, t in declared_tensors(config).items() if placement_of(t).frozen_base
        }
        checksums: dict[str, int] = {}
        changes = self.adapter and self._changes(self.adapter, config)

        def use_checked(weights: "Weights") -> None:
            checked = FingerprintedWeights(weights, frozen, checksums)
            use(PeftMergedWeights(changes, weights, checked) if changes else checked)

        with self._explaining():
            self.source.load(self._config(config), ranks, use_checked)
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
        from runner.checkpoint.tensors import TensorSlice
        from runner.distributed.mesh import Group
        from runner.distributed.placement import whole

        def read_all(weights: "Weights") -> None:
            for name, tensor in whole_tensors(without_lora(config)).items():
                values = torch.empty_like(tensor, device="cpu")
                weights.read(name, TensorSlice(values, whole(tensor.shape), tuple(tensor.shape)))

        return str(self.load(config, Group(), read_all).fingerprint)

    def keep_in(self, run_dir: str) -> None:
        """Keep with the run what another run may prune: checkpoints, and a merged adapter."""
        checkpoints, record = checkpoints_of(run_dir), self.record
        for index, place in enumerate(self.source.locations() if record.load else ()):
            keep(Path(place), kept_folder(checkpoints, str(index), record.load[index]))
        if self.adapter and record.adapter:
            target = kept_folder(checkpoints, ADAPTER_SLOT, record.adapter.path)
            keep(self.adapter.repository.folder, target, only=(ADAPTER_CONFIG, ADAPTER_WEIGHTS))

    def _config(self, config: Config) -> Config:
        """The config of the base alone."""
        record = self.record
        changes: dict[str, Any] = {"seed": record.seed, "model.init_std": record.init_std}
        changes["model.pretrained"] = record.pretrained
        if self.adapter:
            own = self.architecture(config)
            changes |= {key: own[key] for key in ("model.tied", "model.vocab_size")}
        return keys.replace(without_lora(config), changes)

    def _changes(self, adapter: PeftFolder, config: Config) -> "PeftChanges":
        from runner.assembly import whole_tensors
        from runner.lora.peft_tensors import PeftChanges

        shapes, base_shapes = (
            {name: tuple(tensor.shape) for name, tensor in whole_tensors(each).items()}
            for each in (without_lora(config), self._config(config))
        )
        return PeftChanges(adapter, config.model, shapes, base_shapes)

    def _compare_with(self, place: str, config: Config) -> None:
        other = Base.at(_moved(self.record, place))
        other.check(config)
        if other.fingerprint(config) != replace(self, advice="").fingerprint(config):
            raise InputError(f"{self.record} is another base: its weights differ")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self.advice:
                raise
            raise InputError(f"{error}. {self.advice}") from error


def base_of(config: Config, adapters: WeightSource | None) -> Base | None:
    """The base that a job with the source `adapters` needs, if it uses LoRA."""
    if isinstance(adapters, LockstepCheckpoint):
        return _base_of_checkpoint(config, adapters)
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
    if isinstance(adapters, PeftAdapter):
        return _base_of_peft(config, PeftFolder(adapters.path), record, base.path)
    return Base.at(record)


def without_lora(config: Config) -> Config:
    return keys.replace(config, {"model.lora": LoraConfig().model_dump()})


def absolute(place: str) -> str:
    """A path that is valid from any folder. A hub id stays as it is."""
    path = Path(place).expanduser()
    return str(path.resolve()) if path.exists() else place


def _base_of_checkpoint(config: Config, origin: LockstepCheckpoint) -> Base | None:
    checkpoint = origin.peek()
    if (saved := checkpoint.manifest.base) is None:
        return None
    record = _moved(saved, config.model.lora.base)
    advice = (
        "The checkpoint holds only adapters, and needs the base that they were trained on, which "
        f"was {saved}; if that has moved, set model.lora.base to its new place"
    )
    # The checkpoint may have been copied out of its run.
    in_run = checkpoints_of(str(checkpoint.manifest.config.get("run_dir")))
    return Base.at(record, [checkpoint.folder.parent, in_run], advice, moved=record is not saved)


def _base_of_peft(config: Config, folder: PeftFolder, record: BaseRecord, place: str) -> Base:
    """Unless `model.lora.base` vouches for it, it must be the base that the adapter was made for.

    Lockstep's exports have its fingerprint. Other adapters have a name: a model of that name is
    compared with it if it is at hand, and otherwise only the names' last parts can be.
    """
    if is_peft_folder(place) and PeftFolder(place).saved().keys() - folder.saved().keys():
        raise folder.error(  # in PEFT, it would replace that one only in the modules that both have
            f"its base {place} holds an adapter of other modules; merge that with task=export"
        )
    if not folder.is_plain(config.model):
        merged = MergedAdapter(path=absolute(folder.path), digest=folder.digest())
        record = record.model_copy(update={"adapter": merged})
    named, expected = folder.config().base, folder.base_fingerprint()
    if (vouched := config.model.lora.base) is not None:
        if len({without_revision(absolute(each)) for each in (vouched, place)}) > 1:
            raise InputError(f"model.lora.base={vouched}, but the base is given as {place}")
        return Base.at(record)
    advice = (
        f"{folder.path} was made for {named or 'another base'}; to apply it to this one all the "
        f"same, add model.lora.base={place}"
    )
    if expected is not None:
        return Base.at(record.model_copy(update={"fingerprint": expected}), advice=advice)
    if named is None or absolute(named) == record.pretrained:
        return Base.at(record)
    if Path(named).expanduser().is_dir():
        return replace(Base.at(record), same_as=named, advice=advice)
    if not _has_same_name(str(record), named):
        raise InputError(f"{record} can't be told to be the adapter's base. {advice}")
    return Base.at(record)


def _has_same_name(place: str, named: str) -> bool:
    """Whether both end alike, as a hub id does with its download. A revision must match too."""
    name, given = without_revision(named), without_revision(place)
    if name == given and named != name:
        return open_repository(named).name == open_repository(place).name

    def model_name(path: str) -> str:
        """In the hub's cache, a model is in models--OWNER--NAME/snapshots/COMMIT."""
        return Path(path.partition("/snapshots/")[0]).name.rpartition("--")[2].lower()

    return model_name(name) == model_name(given)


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


@dataclass(frozen=True)
class Merged(WeightSource):
    """The weights with which a model without LoRA computes what that of `adapted` does."""

    base: Base
    adapters: WeightSource
    adapted: Config

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        return self.adapters.tokenizer(self.adapted)

    def load(
        self, config: Config, ranks: "Group", use: "Callable[[Weights], None]"
    ) -> Checkpoint | None:
        from runner.assembly import describe
        from runner.distributed.mesh import Mesh
        from runner.lora.weights import MergedWeights

        layers = describe(self.adapted, Mesh(ParallelConfig(), device="meta"))
        trained, checkpoint = read_adapters(self.adapters, self.adapted, ranks)
        self.base.load(self.adapted, ranks, lambda base: use(MergedWeights(base, layers, trained)))
        return checkpoint


def read_adapters(
    source: WeightSource, config: Config, ranks: "Group"
) -> "tuple[dict[str, Tensor], Checkpoint | None]":
    """The whole adapters and, from a checkpoint, the buffers, which training may have changed."""
    import torch

    from runner.assembly import declared_tensors
    from runner.checkpoint.tensors import TensorSlice
    from runner.distributed.placement import placement_of, whole
    from runner.lora.layers import is_adapter

    tensors = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype)
        for name, tensor in declared_tensors(config).items()
        if is_adapter(name)
        or (isinstance(source, LockstepCheckpoint) and not placement_of(tensor).frozen_base)
    }

    def fill(weights: "Weights") -> None:
        for name, tensor in tensors.items():
            weights.read(name, TensorSlice(tensor, whole(tensor.shape), tuple(tensor.shape)))

    return tensors, source.load(config, ranks, fill)


KEY = "model.lora.tokens"


def with_trained_tokens(
    config: Config, source: WeightSource | None, tokenizer: "Tokenizer", corpus: "Corpus | None"
) -> Config:
    """Replace `auto` by ids. Those of loaded adapters stay, and a new run may add to them."""
    lora = config.model.lora
    if not lora.rank:
        return config
    ids = stored = _stored_tokens(config, source)
    is_continued = isinstance(source, LockstepCheckpoint) and source.whole_state
    if not isinstance(source, LockstepCheckpoint) or (
        config.purpose.optimizes and not is_continued
    ):
        added = _automatic(config, tokenizer, corpus) if lora.tokens == "auto" else lora.tokens
        ids = sorted({*stored, *added})
    if lora.tokens != "auto" and lora.token_ids != ids:
        assert source is not None
        raise InputError(
            f"{keys.spell(KEY, lora.tokens)}, but the adapters in {source.path} have "
            f"{keys.spell(KEY, stored)}, to which only a new run can add; leave the key out"
        )
    return keys.replace(config, {KEY: ids})


def with_added_tokens(
    weights: "Weights", config: Config, origin: LockstepCheckpoint | None
) -> "Weights":
    """The `weights` of `origin`, and zeros for the rows of the tokens that `config` adds."""
    ids = config.model.lora.token_ids
    if origin is None or (stored := _stored_tokens(config, origin)) == ids:
        return weights
    return _MoreRows(weights, [ids.index(token) for token in stored])


@dataclass(frozen=True)
class _MoreRows:
    weights: "Weights"
    places: list[int]  # of the stored rows among all

    def read(self, name: str, part: "TensorSlice") -> None:
        import torch

        from runner.checkpoint.tensors import TensorSlice
        from runner.distributed.placement import whole, within

        if not name.endswith(".lora_tokens"):
            self.weights.read(name, part)
            return
        rows, shape = torch.zeros(part.shape), (len(self.places), part.shape[1])
        if self.places:
            self.weights.read(name, TensorSlice(stored := torch.empty(shape), whole(shape), shape))
            rows[self.places] = stored
        part.values.copy_(rows[within(part.box, whole(part.shape))])


def _stored_tokens(config: Config, source: WeightSource | None) -> list[int]:
    """A checkpoint of format 3 has none."""
    if isinstance(source, PeftAdapter):
        return PeftFolder(source.path).token_ids(config.model)
    saved = (
        source.peek().manifest.config.get(KEY) if isinstance(source, LockstepCheckpoint) else None
    )
    return saved if isinstance(saved, list) else []


def _automatic(config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> list[int]:
    from runner.assembly import describe
    from runner.distributed.mesh import Mesh
    from runner.lora.layers import token_tables

    if not (config.purpose.optimizes and corpus and corpus.has_conversations):
        return []
    size = config.model.vocabulary
    if not token_tables(describe(config, Mesh(config.parallel, device="meta")).values(), size):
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
