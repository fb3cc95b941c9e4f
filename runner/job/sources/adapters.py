"""Adapters that no checkpoint of Lockstep's holds: new ones, or those in a PEFT folder."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.checkpoint.peft_folder import PeftFolder
from runner.config.lora import ADAPTER_KEYS
from runner.config.model import ModelConfig
from runner.config.schema import Config
from runner.data.tokenizers.generation_config import GenerationConfig
from runner.data.tokenizers.repository import GENERATION_CONFIG, Repository
from runner.job.sources.saved import Origin
from runner.job.sources.seeded import InitialWeights, Seeded
from runner.job.sources.selection import source_of
from runner.job.sources.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.checkpoint.tensors import Part
    from runner.data.tokenizers.tokenizer import Tokenizer
    from runner.parallel.mesh import Group

log = logging.getLogger(__name__)


def source_with_adapters(config: Config) -> WeightSource | None:
    """`source_of`, which under LoRA becomes the base, unless it is a checkpoint of adapters."""
    source, lora = source_of(config), config.model.lora
    if not lora.rank or (isinstance(source, Origin) and source.peek().manifest.base):
        return source
    base = source or Seeded()
    if lora.adapter is None:
        return NewAdapters(base.key, base.path, base)
    return PeftAdapter("model.lora.adapter", lora.adapter, base)


def adapter_settings(path: str, model: ModelConfig) -> dict[str, Any]:
    """What the PEFT folder at `path` says about config keys, on a base that is a `model`."""
    folder = PeftFolder(path)
    config = folder.config()
    modules = [module for parts in folder.modules(model).values() for module in parts]
    return dict(zip(ADAPTER_KEYS, (config.r, config.alpha, _globs(modules, model)), strict=True))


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
    def read(self, name: str, part: "Part") -> None:
        from runner.parallel.lora import is_adapter

        if is_adapter(name):
            super().read(name, part)


@dataclass(frozen=True)
class PeftAdapter(NewAdapters):
    """`path` is the folder in `model.lora.adapter`."""

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The adapter's own, which may have another chat template, if it gives the base's ids."""
        from runner.data.tokenizers.files import fetch_tokenizer
        from runner.data.tokenizers.tokenizer import tokenizer_of

        tokenizer, generation = self.base.tokenizer(config)
        repository = Repository(self.path, Path(self.path).expanduser())
        if tokenizer is None or not fetch_tokenizer(repository):
            return tokenizer, generation
        if (own := tokenizer_of(repository)).fingerprint != tokenizer.fingerprint:
            log.warning("%s has another tokenizer than its base, whose own is used", self.path)
            return tokenizer, generation
        has_own = repository.on_disk(GENERATION_CONFIG)
        return own, GenerationConfig.read(repository) if has_own else generation

    def check(self, config: Config) -> None:
        from runner.assembly import whole_tensors
        from runner.checkpoint.peft_tensors import as_peft_has_them

        folder = PeftFolder(self.path)
        shapes = folder.shapes()
        for name, tensor in as_peft_has_them(config.model, whole_tensors(config)):
            if name not in shapes:
                raise folder.error(f"it lacks {name}")
            if shapes[name] != list(tensor.shape):
                raise folder.error(
                    f"{name} has shape {shapes[name]}, but {list(tensor.shape)} on this base"
                )

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.checkpoint.peft_tensors import PeftWeights

        use(PeftWeights(PeftFolder(self.path), config.model))
        log.info("loaded the adapter %s", self.path)
