"""A base with its adapters merged in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.checkpoint.finding import Checkpoint
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.data.tokenizers.generation_config import GenerationConfig
from runner.job.sources.base import Base
from runner.job.sources.saved import Origin
from runner.job.sources.source import WeightSource

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.data.tokenizers.tokenizer import Tokenizer
    from runner.parallel.mesh import Group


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
        from runner.checkpoint.merging import MergedWeights
        from runner.parallel.mesh import Mesh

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
    from runner.checkpoint.tensors import Part
    from runner.parallel.lora import is_adapter
    from runner.parallel.placement import placement_of, whole

    tensors = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype)
        for name, tensor in declared_tensors(config).items()
        if is_adapter(name) or (isinstance(source, Origin) and not placement_of(tensor).base)
    }

    def fill(weights: "Weights") -> None:
        for name, tensor in tensors.items():
            weights.read(name, Part(tensor, whole(tensor.shape), tuple(tensor.shape)))

    return tensors, source.load(config, ranks, fill)
