"""Adapters that no checkpoint of Lockstep's holds: new ones, or those in a PEFT folder."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from runner.checkpoint.manifest import TOKENIZER
from runner.config.lora import ADAPTER_KEYS
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.job.selection import source_of
from runner.lora.peft_folder import PeftFolder
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import GENERATION_CONFIG
from runner.weights.hub import open_pretrained
from runner.weights.pretrained import Pretrained
from runner.weights.saved import LockstepCheckpoint
from runner.weights.seeded import InitialWeights, Seeded
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.checkpoint.tensors import TensorSlice
    from runner.distributed.mesh import Group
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
