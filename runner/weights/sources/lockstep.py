"""Lockstep's own checkpoints: the newest intact one at a path, or the average of several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from runner.checkpoint.finding import Checkpoint, open_checkpoint, peek
from runner.checkpoint.manifest import TOKENIZER, DamagedError
from runner.config import keys
from runner.config.migrations import architecture_in
from runner.config.references import is_reference
from runner.config.request import Request
from runner.config.rope import SCALING_KEYS
from runner.config.schema import Config
from runner.config.task import Purpose
from runner.errors import InputError, first_invalid
from runner.models.huggingface.architecture import explicit_keys
from runner.tokenizers.generation_config import GenerationConfig
from runner.tokenizers.repository import without_revision
from runner.weights.source import (
    Weights,
    WeightSource,
    check_shapes,
    gives_other_ids,
    no_ema,
    two_sources,
)

if TYPE_CHECKING:
    from runner.distributed.groups import Group
    from runner.models.describe import ModelTransform
    from runner.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class LockstepCheckpoint(WeightSource):
    """The newest intact checkpoint at `path`. It also has the config of the run that saved it."""

    which: str = field(default="model", kw_only=True)  # or "ema"
    damage: tuple[DamagedError, ...] = field(default=(), kw_only=True)  # found in reading tensors

    @property
    def whole_state(self) -> bool:
        """Whether training resumes with the optimizer state and data position, not just weights."""
        return self.key != "checkpoint.load"

    def is_continued(self, config: Config) -> bool:
        """Whether the job trains on from the checkpoint's whole state."""
        return self.whole_state and config.purpose.optimizes

    def is_resumed(self, config: Config) -> bool:
        """Whether it does so in the checkpoint's own run."""
        return self.key == "run_dir" and config.purpose is Purpose.TRAIN

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that the weights come from. Their tensors aren't checked yet."""
        return [peek(self.key, self.path)]

    def peek(self) -> Checkpoint:
        """The checkpoint whose config and tokenizer apply."""
        return self.checkpoints()[-1]

    def locations(self) -> tuple[str, ...]:
        return tuple(str(checkpoint.folder.resolve()) for checkpoint in self.checkpoints())

    def problems(self, request: Request, settings: Mapping[str, Any]) -> Iterator[str]:
        config, checkpoint = request.config, self.peek()
        if self.is_continued(config):
            if checkpoint.manifest.release:
                yield (
                    f"{checkpoint.folder} holds weights alone; "
                    "start from it with checkpoint.load and a new run_dir"
                )
        elif config.checkpoint.weights == "ema":
            for found in self.checkpoints():
                if not any(key.startswith("ema/") for key in found.manifest.tensors):
                    yield no_ema(found.folder)
        # A resumed run's sources must match anyway, and a base that was left out may have moved.
        if not self.is_resumed(config) and checkpoint.manifest.base is None:
            saved = str(settings.get("model.pretrained"))
            if config.model.pretrained not in (None, saved, without_revision(saved)):
                yield two_sources(self.key)

    def tokenizer(self, config: Config) -> "tuple[Tokenizer | None, GenerationConfig]":
        """If `data.tokenizer` names another tokenizer than the saved one, the ids must match."""
        from runner.tokenizers.tokenizer import load_saved_tokenizer

        checkpoint = self.peek()
        saved, name = checkpoint.manifest, checkpoint.manifest.config["data.tokenizer"]
        if gives_other_ids(config, saved.tokenizer, name):
            raise InputError(
                f"data.tokenizer={config.data.tokenizer} gives other ids than the "
                f"data.tokenizer={name} that {checkpoint.folder} was trained with; use that one"
            )
        tokenizer = load_saved_tokenizer(checkpoint.folder / TOKENIZER)
        return tokenizer, tokenizer.generation

    def tokenizer_name(self, config: Config) -> str | None:
        return self.peek().manifest.config.get("data.tokenizer")

    def vocab_size(self, config: Config) -> int | None:
        return self.peek().manifest.config.get("model.vocab_size")

    def check(self, config: Config, transforms: "Sequence[ModelTransform]") -> None:
        """The keys of a built-in model match already, and so do those of a run that goes on."""
        from runner.models.describe import whole_tensors

        checkpoint = self.peek()
        may_differ = config.model.own_code or config.model.new_parameters
        if not may_differ or checkpoint.manifest.base or self.is_continued(config):
            return
        tensors = whole_tensors(config, transforms).items()
        shapes = {name: t.shape for name, t in tensors if t.numel()}  # an empty one isn't saved
        stored = {
            key.removeprefix("model/"): tensor.shape
            for key, tensor in checkpoint.manifest.tensors.items()
            if key.startswith("model/")
        }
        with self.named_in_errors():
            check_shapes(stored, shapes)

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.weights.readers import CheckpointWeights, ContinuedWeights

        checkpoint = open_checkpoint(self.key, self.path, ranks, self.damage)
        if not self.is_continued(config):
            return CheckpointWeights(checkpoint, self.which)
        return ContinuedWeights(checkpoint, self.is_resumed(config) and ranks.rank == 0)

    def without(self, damage: DamagedError) -> Self:
        """Damage that is met twice is in some other folder, which no older checkpoint avoids."""
        is_known = any(known.folder == damage.folder for known in self.damage)
        return self if is_known else replace(self, damage=(*self.damage, damage))


@dataclass(frozen=True)
class Average(LockstepCheckpoint):
    """`path` is the last of `paths`. All but the weights, such as the config, comes from there."""

    paths: tuple[str, ...]

    def checkpoints(self) -> list[Checkpoint]:
        checkpoints = [peek(self.key, path) for path in self.paths]
        for other in checkpoints[:-1]:
            if problems := list(_mismatches(other, checkpoints[-1])):
                raise InputError.listing([f"{self.key} can't average {text}" for text in problems])
        return checkpoints

    def open(self, config: Config, ranks: "Group") -> Weights:
        from runner.weights.readers import AveragedWeights, CheckpointWeights

        found = (open_checkpoint(self.key, path, ranks) for path in self.paths)
        return AveragedWeights([CheckpointWeights(each, self.which) for each in found])


def origin_of(source: WeightSource | None) -> LockstepCheckpoint | None:
    """The checkpoint of Lockstep's own whose run a job with this source inherits from, if any."""
    return source.top if source and isinstance(source.top, LockstepCheckpoint) else None


def _mismatches(one: Checkpoint, other: Checkpoint) -> Iterator[str]:
    both = f"{one.folder} and {other.folder}"
    if any(checkpoint.manifest.base for checkpoint in (one, other)):
        yield (
            f"{both}: the mean of adapters' factors is not the mean of their products; merge "
            "each with task=export export.format=release, and average those"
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
    """The keys of the architecture that have an effect. A user's code is named without its file."""
    try:
        model = keys.replace(Config(), architecture_in(checkpoint.manifest.config)).model
    except ValidationError as error:
        key, _, reason = first_invalid(error)
        raise InputError(f"{checkpoint.folder} has an invalid {key}: {reason}") from error
    idle = set() if model.learns_positions else {"model.max_positions"}
    if model.rope.factor == 1:
        idle |= set(SCALING_KEYS) - {"model.rope.factor"}
    return {
        key: value.rpartition(":")[2] if is_reference(value) else value
        for key, value in explicit_keys(model).items()
        if f"model.{key}" not in idle
    }
