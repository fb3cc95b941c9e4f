"""The `checkpoint.*` and `export.*` keys."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from runner.config.section import (
    COMMAND,
    LITERAL,
    SOURCE,
    Count,
    Index,
    Needs,
    PathText,
    Positive,
    Section,
    key,
)
from runner.config.training import TRAINS

# One path or a list. The discriminator makes pydantic report the error of the form that was given.
Paths = Annotated[
    Annotated[PathText, Tag("one")] | Annotated[list[PathText], Field(min_length=1), Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "one"),
]


class CheckpointConfig(Section):
    every: Index | None = key(
        1000,
        "Steps between saves. The last step is always saved, and so is a stop by a signal",
        TRAINS,
    )
    every_minutes: Positive | None = key(
        30,
        "Also save when this many minutes have passed since the last save; null turns it off",
        TRAINS,
    )
    background: bool = key(
        True, "Write from a copy in host memory while training continues", TRAINS
    )
    keep: Count | None = key(
        3, "How many of the newest checkpoints to keep; null keeps all", TRAINS
    )
    keep_every: Count | None = key(
        None, "Save at each multiple of this step, and never prune those checkpoints", TRAINS
    )
    load: Paths | None = key(
        None,
        "A run's folder or one checkpoint, from which to take the weights, the model keys and the "
        "tokenizer. A list of them is averaged. It may also be a checkpoint of Megatron-LM's",
        LITERAL,
        SOURCE,
    )
    weights: Literal["model", "ema"] = key(
        "model",
        "Which weights to load: model or ema",
        Needs("checkpoint.load", lambda c: c.checkpoint.load or not c.purpose.optimizes),
        SOURCE,
    )
    branch: PathText | None = key(
        None,
        "Like checkpoint.load, but with the whole training state and, where you set nothing else, "
        "its settings",
        LITERAL,
        SOURCE,
    )
    allow_data_change: bool = key(
        False, "Resume although the data or its order has changed", COMMAND
    )

    @property
    def load_paths(self) -> tuple[str, ...]:
        return (self.load,) if isinstance(self.load, str) else tuple(self.load or ())


class ExportConfig(Section):
    out: PathText | None = key(None, "A new or empty folder to write", LITERAL)
    format: Literal["hf", "peft", "release", "safetensors"] = key(
        "hf",
        "hf (for transformers), safetensors (under Lockstep's names), release (a checkpoint "
        "without optimizer state) or peft (LoRA's adapters alone; the others merge them in)",
    )
    dtype: Literal["fp32", "bf16", "fp16"] = key(
        "fp32", "fp32, bf16 or fp16. A weight too large for fp16 is an error"
    )
