"""The average of several of Lockstep's checkpoints."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.checkpoint.finding import Checkpoint, peek
from runner.config import keys
from runner.config.references import is_reference
from runner.config.schema import Config
from runner.errors import InputError
from runner.models.huggingface.architecture import explicit_keys
from runner.weights.saved import Origin, model_of

if TYPE_CHECKING:
    from runner.checkpoint.loading import Weights
    from runner.distributed.mesh import Group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Average(Origin):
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
        from runner.weights.averaging import AveragedWeights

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
