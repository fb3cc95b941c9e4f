"""A base with its adapters merged in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.checkpoint.finding import Checkpoint
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.lora.base import Base
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.saved import Origin
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group
    from runner.tokenizers.tokenizer import Tokenizer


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
        from runner.lora.merging import MergedWeights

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
    from runner.distributed.placement import placement_of, whole
    from runner.lora.layers import is_adapter

    tensors = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype)
        for name, tensor in declared_tensors(config).items()
        if is_adapter(name) or (isinstance(source, Origin) and not placement_of(tensor).base)
    }

    def fill(weights: "Weights") -> None:
        for name, tensor in tensors.items():
            weights.read(name, Part(tensor, whole(tensor.shape), tuple(tensor.shape)))

    return tensors, source.load(config, ranks, fill)
