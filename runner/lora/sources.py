"""LoRA's weights, as an `Overlay` of two sources: the adapters, and a frozen base under them.

    the keys name                       adapters             base
    any source, and model.lora.rank     Seeded               that source, or else Seeded
    model.lora.adapter, a PEFT folder   PeftAdapter          the named source, or the folder's own
    a checkpoint of adapters            that checkpoint      what its manifest's `BaseRecord` says

`with_adapters` chooses among these while the config is resolved, and `Overlay.fetched` finds the
base before the ranks start. Opening the overlay opens both, and each tensor is read from one.

This module doesn't import torch. `base.py` has the base, and `weights.py` what the sources open.
"""

import contextlib
import functools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.checkpoint.manifest import TOKENIZER, DamagedError
from runner.config import keys
from runner.config.lora import ADAPTER_KEYS
from runner.config.request import Request
from runner.config.rope import SCALING_KEYS
from runner.config.schema import Config
from runner.config.sharing import PublicView
from runner.config.task import Purpose
from runner.errors import InputError
from runner.lora.base import (
    FrozenBase,
    Seeded,
    base_of_checkpoint,
    base_of_peft,
    record_of,
    without_lora,
)
from runner.lora.peft_folder import PeftFolder, is_peft_folder, is_peft_repository
from runner.models.huggingface.rope import write_scaling
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import GENERATION_CONFIG, open_repository, without_revision
from runner.weights.selection import named_source
from runner.weights.source import Weights, WeightSource, gives_other_ids
from runner.weights.sources.lockstep import LockstepCheckpoint, origin_of
from runner.weights.sources.pretrained import Pretrained

if TYPE_CHECKING:
    from runner.data.preprocessing.corpus import Corpus
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKENS, NEW_PARAMETERS = "model.lora.tokens", "model.new_parameters"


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
    if lora.adapter is None or origin_of(source := named_source(config)):
        return request
    folder = PeftFolder(lora.adapter)
    named = lora.base or folder.config().base
    if source is None and named is None:
        raise folder.error("it names no base; set model.pretrained or checkpoint.load to that")
    names_base = request.was_typed("model.pretrained") or config.checkpoint.load
    beats_preset = named and request.was_typed("model.lora.adapter") and not names_base
    if source is None or beats_preset:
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
    found_base: FrozenBase | None = None  # once fetched

    @property
    def base(self) -> FrozenBase:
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

    def tokenizer_name(self, config: Config) -> str | None:
        is_new = isinstance(self.adapters, Seeded)
        return self.named.tokenizer_name(config) if is_new else None

    def fetched(self, config: Config) -> Self:
        adapters = self.adapters
        if origin := origin_of(self):
            base = base_of_checkpoint(config, origin)
        elif isinstance(adapters, PeftAdapter):
            base = base_of_peft(config, adapters.folder, self.named)
            adapters = replace(adapters, base=base.source)
        else:
            base = FrozenBase.at(record_of(self.named, config), config)
        return replace(self, adapters=adapters, found_base=base)

    def completed(self, config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> Config:
        """`model.lora.tokens` as ids, and `model.new_parameters` as the names that the base lacks.

        The ids of loaded adapters stay, and a new run may add more.
        """
        from runner.lora.layers import automatic_tokens

        lora, origin = config.model.lora, origin_of(self)
        ids = stored = self._stored_tokens(config)
        if origin is None or (config.purpose.optimizes and not origin.whole_state):
            is_auto = lora.tokens == "auto"
            added = automatic_tokens(config, tokenizer, corpus) if is_auto else lora.token_ids
            ids = sorted({*stored, *added, *(self._new_ids(config, tokenizer) if is_auto else ())})
        if lora.tokens != "auto" and lora.token_ids != ids:
            raise InputError(
                f"{keys.spell(TOKENS, lora.tokens)}, but the adapters in {self.path} have "
                f"{keys.spell(TOKENS, stored)}, to which only a new run can add; leave the key out"
            )
        return keys.replace(config, {TOKENS: ids, NEW_PARAMETERS: self._new_parameters(config)})

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        size = config.model.vocabulary
        stored = self.adapters.vocab_size(config) or self.base.stored_size or size
        if stored < size and not isinstance(self.adapters, Seeded):
            raise InputError(
                f"the adapters in {self.path} are for {stored} ids, and the vocabulary can't grow "
                f"to {size} under them; merge them with task=export first"
            )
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
        return _Merged(self.key, self.path, self, config), without_lora(config)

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

    def _new_ids(self, config: Config, tokenizer: "Tokenizer") -> set[int]:
        """Those of added tokens and of added rows, of which the base knows nothing."""
        if not (config.purpose.optimizes and isinstance(self.adapters, Seeded)):
            return set()
        size, name = config.model.vocabulary, self.named.tokenizer_name(config)
        ids = set(range(self.named.vocab_size(config) or size, size))
        if name not in (None, config.data.tokenizer):
            with contextlib.suppress(
                InputError
            ):  # `data.tokenizer` stands in for an unreadable one
                own, _ = self.named.tokenizer(keys.replace(config, {"data.tokenizer": name}))
                ids.update(range((own or tokenizer).vocab_size, tokenizer.vocab_size))
        return ids

    def _new_parameters(self, config: Config) -> list[str]:
        """They train in full, which a stored parameter that a glob happens to match must not."""
        from runner.weights.extended import lacking_parameters, matching_parameters

        matching = matching_parameters(config)
        if origin_of(self):
            return list(self._saved_config().get(NEW_PARAMETERS, []))
        if self.found_base is None:
            return matching
        return lacking_parameters(self.base.source, config)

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


def _same_place(one: str, other: str) -> bool:
    return bool(other) and Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _beyond_an_adapter(config: Config, base: FrozenBase) -> str | None:
    """How the model differs from its base in a way that PEFT's files have no place for."""
    model = config.model
    if base.record.adapter:
        return f"{base.record.adapter.path} is merged into the base"
    if model.new_parameters:
        return f"the model adds {model.new_parameters[0]} to its base"
    if (base.stored_size or model.vocabulary) < model.vocabulary:
        return f"the vocabulary has grown to {model.vocabulary} ids"
    if model.lora.token_ids and model.encoder_decoder:
        return "T5's rows of model.lora.tokens were trained"
    own = {key: value for key, value in base.settings(config).items() if key in SCALING_KEYS}
    scaling, in_base = (write_scaling(c.model.rope) for c in (config, keys.replace(config, own)))
    if scaling != in_base:
        return f"the model has the RoPE scaling {json.dumps(scaling)}, unlike {base.record}"
    return None
