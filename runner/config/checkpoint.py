"""The `checkpoint.*` and `export.*` keys."""

from typing import Literal

from runner.config.section import LITERAL, Count, Index, Needs, PathText, Positive, Section, key
from runner.config.task import task_named
from runner.config.training import TRAINS


class CheckpointConfig(Section):
    every: Index | None = key(
        1000,
        "Steps between saves. The last step is always saved, and so is a stop by a signal",
        TRAINS,
    )
    every_minutes: Positive | None = key(
        None,
        "Also save when this long has passed since the last save. 30 on Slurm unless set",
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
    load: PathText | None = key(
        None,
        "A run's folder or one checkpoint, from which to take the weights, the model keys and the "
        "tokenizer",
        LITERAL,
    )
    weights: Literal["model", "ema"] = key(
        "model",
        "Which weights to load: model or ema",
        Needs("checkpoint.load", lambda c: c.checkpoint.load or not task_named(c.task).optimizes),
    )
    branch: PathText | None = key(
        None,
        "Like checkpoint.load, but with the whole training state and, where you set nothing else, "
        "its settings",
        LITERAL,
    )
    allow_data_change: bool = key(False, "Resume although the data or its order has changed")


class ExportConfig(Section):
    out: PathText | None = key(None, "A new or empty folder to write", LITERAL)
    format: Literal["hf", "release", "safetensors"] = key(
        "hf",
        "hf (for transformers), safetensors (under Lockstep's names) or release (a checkpoint "
        "without optimizer state)",
    )
    dtype: Literal["fp32", "bf16", "fp16"] = key(
        "fp32", "fp32, bf16 or fp16. A weight too large for fp16 is an error"
    )
