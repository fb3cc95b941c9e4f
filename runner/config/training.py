"""The keys that say how a model is trained and evaluated.

These are `train.*`, `schedule.*`, `precision.*`, `clip.*`, `ema.*`, `eval.*`, `diagnostics.*` and
`verify.*`.
"""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from runner.config.data import matches
from runner.config.section import (
    COMMAND,
    FILLED_IN,
    FREE,
    INHERIT,
    LAUNCH,
    LAYOUT,
    LITERAL,
    MATCH,
    UNLESS_FINE_TUNING,
    AskedAndSaved,
    Automatic,
    Count,
    Fraction,
    Index,
    Inherits,
    Needs,
    NonNegative,
    PathText,
    Positive,
    Section,
    key,
)
from runner.config.task import Purpose, needs_task


class DiagnosticsConfig(Section):
    every: Count | None = key(
        None,
        "Steps between logging each layer's gradient, weight, update and activation norms under "
        "layers/",
    )


DECAYS = Needs("a schedule that decays", lambda c: c.schedule.name != "constant")


class ScheduleConfig(Section):
    name: Literal["constant", "linear", "cosine", "wsd"] = key(
        "cosine", "constant, linear, cosine, or wsd: warm-up, stable, then a linear decay"
    )
    unit: Literal["tokens", "samples"] = key(
        "tokens",
        "What the schedule counts. With samples, a change of sequence length bends it",
    )
    warmup_steps: Index = key(
        0, "The learning rate rises linearly, and reaches its peak in this step"
    )
    min_lr: NonNegative | None = key(
        None,
        "The learning rate at the end of the decay, and after it. By default a tenth of the peak",
        DECAYS,
    )
    horizon_steps: Count | None = key(
        None,
        "The step at which the decay ends. By default the length that the run was started with",
        DECAYS,
    )
    decay_share: Annotated[float, Field(gt=0, le=1)] = key(
        0.2,
        "The fraction of the horizon over which wsd decays",
        Needs("schedule.name=wsd", lambda c: c.schedule.name == "wsd"),
    )


TRAINS = needs_task("train")
OPTIMIZES = Needs("task=train", lambda c: c.purpose.optimizes or c.purpose is Purpose.ESTIMATE)
HAS_LENGTH = Needs("task=train", lambda c: OPTIMIZES.is_met(c) or c.purpose is Purpose.REPLAY)
ON_GPUS = Needs("a GPU", lambda c: c.device != "cpu", of_machine=True)
# The keys whose `auto` a job replaces when it starts (`job/automatic.py`).
AUTOMATIC = ("precision.name", "train.compile")
DYNAMIC = Needs("precision.loss_scale.dynamic=true", lambda c: c.precision.loss_scale.dynamic)


def _was_exact(both: AskedAndSaved) -> bool:
    return bool(both.saved.get("train.exact"))


def stays_exact(both: AskedAndSaved) -> bool:
    reads_data = both.config.purpose.reads_data
    return _was_exact(both) and reads_data and not both.is_changed("train.exact")


OTHER_BITS = (
    "{asked}, but {stored} has {saved}, and under train.exact that decides the bits; {fix}, or "
    "change it in a checkpoint.branch"
)
# An exact run is also evaluated exactly, in its own precision.
KEPT_IF_EXACT = Inherits(UNLESS_FINE_TUNING, stays_exact)
# The sizes that decide an exact run's bits are fixed on a resume, and dropped with the mode.
DECIDES_BITS = (
    Automatic(None, _was_exact),
    Inherits((MATCH, INHERIT, FREE, INHERIT, INHERIT), stays_exact, OTHER_BITS),
    Inherits(FREE, _was_exact),
)


class TrainConfig(Section):
    steps: Count | None = key(
        None,
        "The run's length in steps, skipped ones included. 1000 unless another length is set",
        HAS_LENGTH,
    )
    samples: Count | None = key(
        None, "The length in samples. The run ends with the first step that reaches it", HAS_LENGTH
    )
    tokens: Count | None = key(None, "The length in tokens, padding included", HAS_LENGTH)
    epochs: Positive | None = key(
        None, "The length in passes over the training share of all paths together", HAS_LENGTH
    )
    tokens_per_parameter: Positive | None = key(
        None,
        "The length in tokens for each of the model's parameters, embeddings and frozen ones too",
        HAS_LENGTH,
    )
    # An evaluation inherits it too: `eval.batches` counts global batches.
    global_batch: Count = key(
        24,
        "Samples in a step, over all ranks. It may change at a resume",
        Inherits(UNLESS_FINE_TUNING),
    )
    micro_batch: Count | None = key(
        None,
        "Samples in a forward pass. By default the most that train.micro_batch_tokens allows, that "
        "divide the batch, and that are few enough to fill a pipeline. If dp doesn't divide the "
        "batch, the size that leaves the fullest replica least to do",
        LAUNCH,
        *DECIDES_BITS,
    )
    micro_batch_tokens: Count | None = key(
        None,
        "The most tokens in a rank's forward pass. By default 1,024 × tp on a CPU. On a GPU it is "
        "chosen at each start, by the model's size and the GPU's memory",
        Needs("train.micro_batch=null", lambda c: c.train.micro_batch is None),
        LAUNCH,
    )
    rampup: tuple[Count, Count, Count] | None = key(
        None,
        "[start, increment, samples]: the global batch grows from start in equal increments over "
        "that many samples. Each size must be whole micro-batches, and at least dp of them",
    )
    stop_at: Count | None = key(
        None, "Save and exit after this step, with the schedules unchanged", TRAINS, COMMAND
    )
    freeze: list[str] = key(
        [], "Globs over the names of parameters to freeze. Each must match something", OPTIMIZES
    )
    recompute: bool | Literal["selective"] = key(
        False,
        "true keeps only each layer's input, and runs the layer again in the backward pass. "
        "selective keeps the outputs of matmuls and attention too, and recomputes the rest",
        OPTIMIZES,
        LAYOUT,
    )
    compile: bool | Literal["auto"] = key(
        "auto",
        "Compile each block and the loss with torch.compile. auto does so for a run on GPUs that "
        "is long enough to repay it. Under train.exact it fuses only what can't change a bit",
        OPTIMIZES,
        FILLED_IN,
    )
    deterministic: bool = key(
        False,
        "Use deterministic GPU kernels, so that a run repeats and resumes bit for bit on one "
        "layout",
        ON_GPUS,
    )
    exact: bool = key(
        False,
        "Give the same bits on every layout, in all weights and all metrics outside perf/. "
        "train.micro_batch and train.exact_max_tp then define the run, and checkpoints keep them",
        Needs("task=train", lambda c: OPTIMIZES.is_met(c) or c.task == "eval"),
        KEPT_IF_EXACT,
    )
    exact_max_tp: Count | None = key(
        None,
        "The largest parallel.tp that the run may ever use, and a multiple of any other. By "
        "default the largest power of two up to 8 that the model can be split by. Less is faster",
        Needs("train.exact=true", lambda c: c.train.exact),
        *DECIDES_BITS,
        FILLED_IN,
    )
    max_skipped: Count = key(
        10, "End the run after this many steps in a row whose gradient isn't finite", OPTIMIZES
    )
    skip_spikes: Positive | None = key(
        None,
        "Skip a step whose loss or gradient norm is this many standard deviations above its mean "
        "over the last 128 steps. 6 is usual",
        OPTIMIZES,
    )

    @property
    def must_repeat(self) -> bool:
        """Whether the same command has to give the same bits, on GPUs too."""
        return self.deterministic or self.exact

    @property
    def may_compile(self) -> bool:
        """Whether compiling keeps that promise. Under `exact` it changes no bit."""
        return self.exact or not self.deterministic

    @property
    def compiles_layers(self) -> bool:
        """Under `exact`, only the mode's own arithmetic is compiled."""
        return self.compile is True and not self.exact

    @property
    def fixes_micro_batch(self) -> bool:
        """Whether the micro-batch is given or defines the run, so that no machine may choose it."""
        return bool(self.micro_batch or self.micro_batch_tokens or self.exact)


class LossScaleConfig(Section):
    initial: Positive = key(65536.0, "The loss scale at the start")
    dynamic: bool = key(True, "Adapt the scale to overflows; false keeps it constant")
    window: Count = key(
        1000, "Double the scale after this many steps in a row without an overflow", DYNAMIC
    )
    hysteresis: Count = key(
        2,
        "Halve the scale at this overflow since it last doubled, and at each further one",
        DYNAMIC,
    )
    min: Positive = key(1.0, "The smallest scale", DYNAMIC)


class PrecisionConfig(Section):
    name: Literal["auto", "fp32", "bf16", "fp16"] = key(
        "auto",
        "The dtype of activations and matmuls, set by precision=NAME. auto is bf16 on a GPU that "
        "has it and otherwise fp32, and a resume keeps the choice. Master weights stay in fp32",
        Automatic("auto"),
        KEPT_IF_EXACT,
        FILLED_IN,
    )
    tf32: bool = key(
        False, "Allow TF32 for fp32 matmuls on a GPU. With it, precision=auto is fp32", ON_GPUS
    )
    loss_scale: LossScaleConfig = key(
        LossScaleConfig(),
        "Loss scaling for fp16",
        Needs("precision=fp16", lambda c: c.precision.name == "fp16", of_machine=True),
        OPTIMIZES,
    )


class ClipConfig(Section):
    max_norm: Positive | None = key(
        1.0, "Clip the gradient to this norm. null turns clipping off; the norm is still logged"
    )
    norm_type: Annotated[float, Field(ge=1)] = key(
        2.0, "Any p ≥ 1, or inf. Each weight counts once, however it is sharded or replicated"
    )


class EmaConfig(Section):
    decay: Fraction | None = key(
        None, "Keep an fp32 moving average of the trainable weights, with this decay"
    )
    warmup: bool = key(
        False,
        "Use at most (1 + n) / (10 + n) as the decay of update n, counted from 0",
        Needs("ema.decay", lambda c: c.ema.decay is not None),
    )


class VerifyConfig(Section):
    steps: Count = key(
        3, "Steps to compare with a single process. A replay takes all unless this is set"
    )


class EvalConfig(Section):
    every: Index | None = key(
        100, "Steps between validations; null or 0 validates after the last step alone", TRAINS
    )
    batches: Count | None = key(
        8, "Global batches to evaluate, with no sample twice; null evaluates all"
    )
    fixed: bool = key(
        True, "Evaluate the same samples every time, whatever the seed; false reads new ones"
    )
    choices: dict[str, PathText] = key(
        {},
        "eval.choices.NAME=PATH logs eval/NAME/accuracy and eval/NAME/accuracy_norm on a "
        "multiple-choice file, whose records have context, choices and answer",
        LITERAL,
        needs_task("train", "eval"),
    )
    generate: dict[str, PathText] = key(
        {},
        "eval.generate.NAME=PATH logs eval/NAME/exact_match of the greedy answers to a file whose "
        "records have prompt, messages or question, and answer",
        LITERAL,
        needs_task("train", "eval"),
    )
    split: Literal["valid", "test"] = key(
        "valid", "The split that task=eval scores: valid or test", needs_task("eval"), COMMAND
    )
    out: PathText | None = key(
        None, "A JSON file for the result of task=eval", LITERAL, needs_task("eval"), COMMAND
    )

    @property
    def benchmarks(self) -> list[tuple[str, str, str]]:
        """KIND, NAME and PATH of each `eval.KIND.NAME=PATH`."""
        kinds = {"choices": self.choices, "generate": self.generate}
        return [(kind, name, path) for kind, sets in kinds.items() for name, path in sets.items()]

    def problems(self) -> Iterator[str]:
        for kind, name, path in self.benchmarks:
            if next(matches(path), None) is None:
                yield f"eval.{kind}.{name}: there is no file, folder or glob match {path}"
