"""The whole config. Each section's keys are declared in a module beside this one."""

from typing import Literal

from pydantic import JsonValue

from runner.config.checkpoint import CheckpointConfig, ExportConfig
from runner.config.data import DataConfig, PrepareConfig, SamplesConfig
from runner.config.generate import GenerateConfig, ServeConfig
from runner.config.launcher import LauncherConfig
from runner.config.model import ModelConfig
from runner.config.objective import HAS_LOSS, OF_NO_OTHER, OF_THE_OBJECTIVE, ObjectiveConfig
from runner.config.optim import OptimConfig
from runner.config.parallel import DP, DdpConfig, ParallelConfig
from runner.config.plan import PlanConfig
from runner.config.section import (
    ARCHITECTURE,
    CODE,
    FRAMING,
    LAUNCH,
    LAYOUT,
    LITERAL,
    TRAINING,
    UNLESS_FINE_TUNING,
    Index,
    Inherits,
    PathText,
    Section,
    key,
)
from runner.config.task import Purpose, needs_task
from runner.config.tracking import ProfileConfig, TensorboardConfig, WandbConfig
from runner.config.training import (
    OPTIMIZES,
    TRAINS,
    ClipConfig,
    DiagnosticsConfig,
    EmaConfig,
    EvalConfig,
    PrecisionConfig,
    ScheduleConfig,
    TrainConfig,
    VerifyConfig,
)


class Config(Section):
    task: str = key("train", "What to do: one of the tasks that --help lists")
    run_dir: PathText = key(
        "${new_run_dir:}",
        "The folder that holds all of a run; by default a new one in outputs/. The same command "
        "with the same run_dir resumes",
        LITERAL,
    )
    seed: Index = key(
        1234, "Decides the initial weights, the dropout masks and the order of samples", TRAINING
    )
    device: Literal["auto", "cpu", "cuda"] = key(
        "auto",
        "cpu, cuda, or auto for CUDA where there is a GPU. With fewer GPUs than local ranks, the "
        "ranks share them",
        LAUNCH,
    )
    # An evaluation inherits them too, as a `data.provider` may read them.
    vars: dict[str, JsonValue] = key(
        {},
        "Your own variables, which other keys read as ${vars.NAME} or in ${calc:EXPRESSION}",
        TRAINING,
        Inherits(UNLESS_FINE_TUNING),
    )
    model: ModelConfig = key(ModelConfig(), "The architecture", ARCHITECTURE)
    data: DataConfig = key(DataConfig(), "The corpus, its tokenizer and its samples", FRAMING)
    objective: ObjectiveConfig = key(
        ObjectiveConfig(), "What is learned", HAS_LOSS, TRAINING, OF_THE_OBJECTIVE, OF_NO_OTHER
    )
    train: TrainConfig = key(TrainConfig(), "The run's length and batches", TRAINING)
    parallel: ParallelConfig = key(
        ParallelConfig(), "The layout. There are tp × cp × pp × dp ranks", LAYOUT
    )
    ddp: DdpConfig = key(DdpConfig(), "How data-parallel ranks reduce gradients", OPTIMIZES, LAYOUT)
    precision: PrecisionConfig = key(PrecisionConfig(), "Mixed precision", TRAINING)
    optim: OptimConfig = key(OptimConfig(), "The optimizer", OPTIMIZES, TRAINING)
    schedule: ScheduleConfig = key(
        ScheduleConfig(), "The learning-rate schedule", OPTIMIZES, TRAINING
    )
    clip: ClipConfig = key(ClipConfig(), "Gradient clipping", OPTIMIZES, TRAINING)
    ema: EmaConfig = key(
        EmaConfig(), "An exponential moving average of the weights", OPTIMIZES, TRAINING
    )
    eval: EvalConfig = key(EvalConfig(), "Validation during training, and task=eval", TRAINING)
    callbacks: list[str] = key(
        [],
        "Your own subclasses of api.Callback, each as file.py:name or module:name",
        CODE,
        TRAINS,
        TRAINING,
    )
    checkpoint: CheckpointConfig = key(CheckpointConfig(), "Saving and loading", LAUNCH)
    launcher: LauncherConfig = key(LauncherConfig(), "Where runs start: here, or on Slurm", LAUNCH)
    wandb: WandbConfig = key(WandbConfig(), "Reporting to Weights & Biases", LAUNCH)
    diagnostics: DiagnosticsConfig = key(
        DiagnosticsConfig(), "Statistics of each layer", needs_task("train", "plan"), TRAINING
    )
    tensorboard: TensorboardConfig = key(TensorboardConfig(), "Reporting to TensorBoard", LAUNCH)
    profile: ProfileConfig = key(ProfileConfig(), "PyTorch's profiler", LAUNCH)
    verify: VerifyConfig = key(VerifyConfig(), "For task=verify", needs_task("verify"))
    prepare: PrepareConfig = key(PrepareConfig(), "For task=prepare", LAUNCH)
    samples: SamplesConfig = key(SamplesConfig(), "For task=samples", needs_task("samples"))
    export: ExportConfig = key(ExportConfig(), "For task=export", needs_task("export"))
    generate: GenerateConfig = key(GenerateConfig(), "Generating text", LAUNCH)
    serve: ServeConfig = key(ServeConfig(), "For task=serve", needs_task("serve"))
    plan: PlanConfig = key(PlanConfig(), "The cluster that task=plan plans for")
    from_environment: dict[str, str] = key(
        {},
        "Recorded by Lockstep: the keys whose values came from ${oc.env:...}, with their "
        "expressions, which stand in for the values in whatever is made for sharing",
    )
    from_machine: list[str] = key(
        [], "Recorded by Lockstep: the keys that it chose for this machine. A resume chooses again"
    )

    # Not a key: `tasks.with_task` passes it down, with the name of the task that declared it.
    _purpose: tuple[str, Purpose] = ("train", Purpose.TRAIN)

    def model_post_init(self, _: object, /) -> None:
        if self.data.holds != self.objective.holds:
            vars(self)["data"] = self.data.holding(self.objective.holds)

    @property
    def purpose(self) -> Purpose:
        task, purpose = self._purpose
        assert task == self.task, "a config gets its task through tasks.with_task"
        return purpose

    def for_task(self, task: str, purpose: Purpose) -> "Config":
        config = self.model_copy(update={"task": task})
        config._purpose = task, purpose
        return config

    @property
    def is_submitted(self) -> bool:
        """Whether it goes to Slurm. A quick task runs here under any launcher."""
        is_long = self.purpose.loads_weights or self.purpose is Purpose.TOKENIZE
        return is_long and self.launcher.name == "slurm"

    @property
    def has_auto_dp(self) -> bool:
        """Whether `parallel.dp` was given as `auto`, and so is decided at each start."""
        return DP in self.from_machine

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed
