"""Adapters that no checkpoint of Lockstep's holds: new ones, or those in a PEFT folder."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from runner.checkpoint.peft_folder import PeftFolder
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
