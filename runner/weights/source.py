"""What a job asks of the place that its weights come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.tokenizers.generation_config import GenerationConfig

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group
    from runner.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class WeightSource(ABC):
    """Only `check` and `load` may import torch."""

    key: str  # the config key that named the source
    path: str

    @abstractmethod
    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The tokenizer, if any, and the generation config that come with the weights."""

    def settings(self, config: Config) -> dict[str, Any]:
        """What the source says about config keys, by dotted key. `config` isn't resolved yet.

        Those of the architecture must hold. The others apply unless the user sets them.
        """
        return {}

    def locations(self) -> tuple[str, ...]:
        """Paths that name these very weights from any folder, even after their run has moved on."""
        return (self.path,)

    def fetched(self) -> Self:
        """This source, with its files downloaded."""
        return self

    def check(self, config: Config) -> None:  # noqa: B027
        """Before the ranks start, refuse weights that don't fit the model."""

    @abstractmethod
    def load(
        self, config: Config, ranks: "Group", use: "Callable[[Weights], None]"
    ) -> Checkpoint | None:
        """Call `use` with the weights, on all `ranks`. Returns their checkpoint, if they have one.

        `use` must not communicate, and is called again if an older checkpoint has to stand in for
        a damaged one.
        """
