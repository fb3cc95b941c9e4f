"""A model's initial weights, as a source from which any part can be read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.config.schema import Config
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from torch import Tensor

    from runner.checkpoint.loading import Weights
    from runner.checkpoint.tensors import TensorSlice
    from runner.distributed.mesh import Group


@dataclass(frozen=True)
class Seeded(WeightSource):
    """The weights that `get_model` would initialize."""

    key: str = "seed"
    path: str = ""

    def tokenizer(self, config: Config) -> tuple[None, GenerationConfig]:
        return None, GenerationConfig()

    def locations(self) -> tuple[str, ...]:
        return ()

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> None:
        from runner.assembly import declared_tensors

        use(InitialWeights(declared_tensors(config), config.seed))


@dataclass(frozen=True)
class InitialWeights:
    tensors: "Mapping[str, Tensor]"
    seed: int

    def read(self, name: str, part: "TensorSlice") -> None:
        from runner.distributed.initial import key_of
        from runner.distributed.placement import placement_of

        placement = placement_of(self.tensors[name])
        if placement.initial is None:
            part.values.copy_(self.tensors[name].detach()[placement.index_of(part.box)])
        else:
            placement.initial.fill(part.values, part.box, part.shape, key_of(self.seed, name))
