"""The average of several of Lockstep's checkpoints.

One of Lockstep's own checkpoints.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from runner.checkpoint.finding import Checkpoint, peek
from runner.checkpoint.manifest import TOKENIZER
from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.references import is_reference
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError
from runner.models.huggingface.architecture import explicit_keys
from runner.tokenizers.generation_config import GenerationConfig
from runner.weights.source import WeightSource

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group
    from runner.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LockstepCheckpoint(WeightSource):
    """The newest intact checkpoint at `path`. It also has the config of the run that saved it."""

    which: str = field(default="model", kw_only=True)  # or "ema"

    @property
    def whole_state(self) -> bool:
        """Whether training resumes with the optimizer state and data position, not just weights."""
        return self.key != "checkpoint.load"

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the weights come from. Their tensors aren't checked yet."""
        return [peek(self.key, self.path)]

    def peek(self) -> Checkpoint:
        """The checkpoint whose config and tokenizer apply."""
        return self.checkpoints()[-1]

    def locations(self) -> tuple[str, ...]:
        return tuple(str(checkpoint.folder.resolve()) for checkpoint in self.checkpoints())

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the saved one, the ids must match."""
        from runner.data.preprocessing.corpus import choose_tokenizer
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        checkpoint = self.peek()
        saved, name = checkpoint.manifest, checkpoint.manifest.config["data.tokenizer"]
        if (
            config.data.tokenizer != name
            and choose_tokenizer(config.data).fingerprint != saved.tokenizer
        ):
            raise InputError(
                f"data.tokenizer={config.data.tokenizer} gives other ids than the "
                f"data.tokenizer={name} that {checkpoint.folder} was trained with; use that one"
            )
        tokenizer = load_saved_tokenizer(checkpoint.folder / TOKENIZER)
        return tokenizer, tokenizer.generation

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> Checkpoint:
        from runner.checkpoint.loading import CheckpointWeights

        which = self.which
        checkpoint = self.open(config, ranks, lambda found: use(CheckpointWeights(found, which)))
        log.info("loaded the %s weights of %s", which, checkpoint.folder)
        return checkpoint

    def open(self, config: Config, ranks: "Group", use: Callable[[Checkpoint], None]) -> Checkpoint:
        """As `load`, but `use` gets the whole checkpoint."""
        from runner.checkpoint.loading import load_checkpoint

        resumes = self.key == "run_dir" and config.purpose is Purpose.TRAIN
        return load_checkpoint(self.key, self.path, ranks, use, repair=resumes)


def architecture_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The saved model's keys. One that is newer than the checkpoint has its default."""
    saved = checkpoint.manifest.config
    return {key: saved.get(key, default) for key, default in ModelConfig().architecture().items()}


def model_of(checkpoint: Checkpoint) -> ModelConfig:
    try:
        return keys.replace(Config(), architecture_of(checkpoint)).model
    except ValidationError as error:
        raise invalid_config(checkpoint, error) from error


def invalid_config(checkpoint: Checkpoint, error: ValidationError) -> InputError:
    detail = error.errors()[0]
    key = ".".join(map(str, detail["loc"]))
    return InputError(f"{checkpoint.folder} has an invalid {key}: {detail['msg']}")


@dataclass(frozen=True)
class Average(LockstepCheckpoint):
    """`path` is the last of `paths`. All but the weights, such as the config, comes from there."""

    paths: tuple[str, ...]

    def checkpoints(self) -> list[Checkpoint]:
        checkpoints = [peek(self.key, path) for path in self.paths]
        for other in checkpoints[:-1]:
            if problems := list(_problems(other, checkpoints[-1])):
                raise InputError.listing([f"{self.key} can't average {text}" for text in problems])
        return checkpoints

    def load(self, config: Config, ranks: "Group", use: "Callable[[Weights], None]") -> Checkpoint:
        from runner.checkpoint.loading import CheckpointWeights, load_checkpoint
        from runner.weights.readers import AveragedWeights

        which = self.which
        found = [load_checkpoint(self.key, path, ranks, lambda _: None) for path in self.paths]
        use(AveragedWeights([CheckpointWeights(checkpoint, which) for checkpoint in found]))
        folders = "".join(f"\n  {checkpoint.folder}" for checkpoint in found)
        log.info("loaded the average of the %s weights of:%s", which, folders)
        return found[-1]


def _problems(one: Checkpoint, other: Checkpoint) -> Iterator[str]:
    both = f"{one.folder} and {other.folder}"
    if any(checkpoint.manifest.config.get("model.lora.rank") for checkpoint in (one, other)):
        yield (
            f"{both}: the mean of LoRA's factors is not the mean of their products; merge each "
            "with task=export export.format=release, and average those"
        )
        return
    ours, theirs = _comparable(one), _comparable(other)
    if differences := [
        f"{keys.spell(f'model.{key}', value)} and {keys.spell(f'model.{key}', theirs[key])}"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ]:
        yield f"{both}: they have {'; '.join(differences)}"
    if one.manifest.tokenizer != other.manifest.tokenizer:
        names = (
            keys.spell("data.tokenizer", c.manifest.config["data.tokenizer"]) for c in (one, other)
        )
        yield f"{both}: their tokenizers give different ids ({' and '.join(names)})"


def _comparable(checkpoint: Checkpoint) -> dict[str, Any]:
    """The architecture, with default sizes filled in, and a user's code named without its file."""
    model = model_of(checkpoint)
    return {
        key: value.rpartition(":")[2] if is_reference(value) else value
        for key, value in explicit_keys(model).items()
        if key != "max_positions" or model.learns_positions
    }
