"""`WeightSource`, the place that a job's weights come from, and the `Weights` that it opens.

A source is a small value that names files. It is asked, in this order:

    while the config is resolved   settings, problems       these must not import torch
    before the ranks start         tokenizer, fetched       nor must these
                                   completed, check
    on every rank                  open                     through `attempts`

Each rank then reads only the boxes that it holds, whatever layout wrote them:

    for attempt in source.attempts(config, mesh.host):
        with attempt as weights:
            weights.read("head.output.weight", TensorSlice(values, box, shape))

A checkpoint's tensors are checked as they are read. If any rank finds damage, the loop runs again
on all ranks with an older checkpoint. Otherwise it runs once.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runner.checkpoint.finding import Checkpoint, agreeing_on_damage
from runner.checkpoint.manifest import DamagedError
from runner.config.request import Request
from runner.config.schema import Config
from runner.errors import InputError, amended
from runner.tokenizers.generation_config import GenerationConfig

if TYPE_CHECKING:
    from runner.checkpoint.tensors import TensorSlice
    from runner.data.preprocessing.corpus import Corpus
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer


class Weights(ABC):
    """A model's tensors by Lockstep's names, of which any box can be read."""

    checkpoint: Checkpoint | None = None  # Lockstep's checkpoint that they are in, if any

    @abstractmethod
    def read(self, name: str, part: "TensorSlice") -> None:
        """Fill `part` of the tensor `name`. It must not communicate."""

    def holds(self, name: str) -> bool:
        """Whether it has the tensor `name`. If not, `model.new_parameters` may add that."""
        return True

    def finish(self) -> None:  # noqa: B027
        """Called on all ranks together, once they have read their parts and found no damage."""

    def manifest_fields(self) -> dict[str, Any]:
        """What the checkpoints of a run must record, if they leave some of these weights out."""
        return {}


@dataclass(frozen=True)
class WeightSource(ABC):
    key: str  # the config key that named the source
    path: str

    @classmethod
    def found_at(cls, key: str, path: str) -> Self | None:
        """The source at `path`, if it is of this kind. Only a module's `SOURCE` is asked."""
        return None

    @abstractmethod
    def open(self, config: Config, ranks: "Group") -> Weights:
        """All `ranks` call this together."""

    def settings(self, config: Config) -> dict[str, Any]:
        """What the source says about config keys, by dotted key. `config` isn't resolved yet.

        Those of the architecture must hold. The others apply unless the user sets them.
        """
        return {}

    def problems(self, request: Request, settings: Mapping[str, Any]) -> Iterator[str]:
        """What the request asks that this source, which has `settings`, can't give."""
        if request.config.checkpoint.weights == "ema":
            yield no_ema(Path(self.path))
        if request.config.model.pretrained is not None and self.key != "model.pretrained":
            yield two_sources(self.key)

    def missing_tokenizer(self) -> str:
        """The message for when neither `settings` nor the user names a tokenizer."""
        return (
            f"{self.key}={self.path} has no tokenizer; set data.tokenizer to the Hugging Face id "
            "or folder of the one that it was trained with"
        )

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """The tokenizer, if any, and the generation config that come with the weights."""
        return None, GenerationConfig()

    def tokenizer_name(self, config: Config) -> str | None:
        """The `data.tokenizer` that stands for the weights' own, if they have one."""
        return self.settings(config).get("data.tokenizer")

    def vocab_size(self, config: Config) -> int | None:
        """The `model.vocab_size` of the stored weights, if the source knows it."""
        return self.settings(config).get("model.vocab_size")

    def fetched(self, config: Config) -> Self:
        """This source, with its files found and downloaded."""
        return self

    def completed(self, config: Config, tokenizer: "Tokenizer", corpus: "Corpus | None") -> Config:
        """`config` with those of the source's keys filled in that depend on the data."""
        return config

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:  # noqa: B027
        """Refuse weights that don't fit the model that `config` and `transforms` describe."""

    def locations(self) -> tuple[str, ...]:
        """Paths that name these very weights from any folder, even after their run has moved on."""
        return (str(Path(self.path).expanduser().resolve()),)

    def without(self, damage: DamagedError) -> Self:
        """The source that stands in for a damaged checkpoint, or this one if there is none."""
        return self

    @property
    def top(self) -> "WeightSource":
        """The source of the weights that train: this one, unless it overlays another."""
        return self

    def stack(self) -> "list[WeightSource]":
        """The sources that keys name in this one. The `settings` of later ones beat earlier."""
        return [self]

    def merged(self, config: Config) -> "tuple[WeightSource, Config]":
        """The same model as a plain one, with whatever overlays its weights added into them."""
        return self, config

    def named_in_errors(self) -> contextlib.AbstractContextManager[None]:
        return amended(subject=f"{self.key}={self.path}")

    def attempts(
        self, config: Config, ranks: "Group"
    ) -> Iterator[contextlib.AbstractContextManager[Weights]]:
        """`open`, with the fall-back on damage. The block may stop early, so can't communicate."""
        source, is_done = self, False

        @contextlib.contextmanager
        def attempt() -> Iterator[Weights]:
            nonlocal source, is_done
            weights = source.open(config, ranks)
            try:
                with agreeing_on_damage(ranks):
                    yield weights
            except DamagedError as damage:
                if (older := source.without(damage)) == source:
                    raise
                source = older
            else:
                weights.finish()
                is_done = True

        while not is_done:
            yield attempt()


def gives_other_ids(config: Config, fingerprint: str, *own_names: str) -> bool:
    """Whether `data.tokenizer` differs from a source's own tokenizer in more than its name."""
    from runner.data.preprocessing.corpus import choose_tokenizer

    is_own = config.data.tokenizer in own_names
    return not is_own and choose_tokenizer(config.data).fingerprint != fingerprint


def check_shapes(stored: Mapping[str, Sequence[int]], model: Mapping[str, Sequence[int]]) -> None:
    """Refuse tensors under our own names that are more, fewer or other than the `model`'s."""
    for name in (*model, *stored):
        theirs, ours = (tuple(s[name]) if name in s else "missing" for s in (stored, model))
        if theirs != ours:
            raise InputError(f"its {name} is {theirs}, but the model's is {ours}")


def no_ema(folder: Path) -> str:
    return f"checkpoint.weights=ema, but {folder} has no EMA; use checkpoint.weights=model"


def two_sources(key: str) -> str:
    return f"model.pretrained and {key} both say where to start; set only one"
