"""Every key with its type, range and default. `docs/configuration.md` says what each one means."""

from typing import Annotated, Literal

from pydantic import Field

from runner.config.data import DataConfig, PrepareConfig, SamplesConfig
from runner.config.generate import GenerateConfig, ServeConfig
from runner.config.launcher import LauncherConfig
from runner.config.model import ModelConfig
from runner.config.plan import PlanConfig
from runner.config.section import Count, Fraction, Index, NonNegative, Place, Positive, Section
from runner.config.tracking import WandbConfig


class TrainConfig(Section):
    steps: Count | None = None
    samples: Count | None = None
    global_batch: Count = 24
    micro_batch: Count | None = None
    rampup: tuple[Count, Count, Count] | None = None
    stop_at: Count | None = None
    freeze: list[str] = []
    recompute: bool = False
    compile: bool = False
    deterministic: bool = False
    max_skipped: Count = 10


class ParallelConfig(Section):
    tp: Count = 1
    pp: Count = 1
    dp: Count = 1
    ep: Count = 1
    virtual_stages: Count = 1
    sequence_parallel: bool = False
    split_rank: Count | None = None
    timeout_s: Positive = 1800
    connect_timeout_s: Positive = 300

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def stages(self) -> int:
        """Pipeline stages over all ranks. Without a pipeline there is nothing to interleave."""
        return self.pp * self.virtual_stages if self.pp > 1 else 1


class DdpConfig(Section):
    name: Literal["torch", "local", "fsdp"] = "torch"
    bucket_mib: Positive = 25
    reduce_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    keep_gathered: bool = False


class LossScaleConfig(Section):
    initial: Positive = 65536
    dynamic: bool = True
    window: Count = 1000
    hysteresis: Count = 2
    min: Positive = 1


class PrecisionConfig(Section):
    name: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool = False
    loss_scale: LossScaleConfig = LossScaleConfig()


class OptimConfig(Section):
    name: str = "adamw"
    lr: NonNegative = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.1
    zero: bool = False


class ScheduleConfig(Section):
    name: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: Index = 0
    min_lr: NonNegative | None = None
    horizon_steps: Count | None = None
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2


class ClipConfig(Section):
    max_norm: Positive | None = 1.0
    norm_type: Annotated[float, Field(ge=1)] = 2.0


class EmaConfig(Section):
    decay: Fraction | None = None
    warmup: bool = False


class EvalConfig(Section):
    every: Index | None = 100
    batches: Count | None = 8
    fixed: bool = True
    split: Literal["valid", "test"] = "valid"
    out: Place | None = None


class CheckpointConfig(Section):
    every: Index | None = 1000
    every_minutes: Positive | None = None
    background: bool = True
    keep: Count | None = 3
    keep_every: Count | None = None
    load: Place | None = None
    weights: Literal["model", "ema"] = "model"
    branch: Place | None = None
    allow_data_change: bool = False


class ProfileConfig(Section):
    enabled: bool = False
    ranks: list[Index] | None = None
    wait: Index = 1
    warmup: Count = 1
    active: Count = 3
    modules: bool = False
    shapes: bool = False
    memory: bool = False
    nvtx: bool = False
    peak_tflops: Positive | None = None


class VerifyConfig(Section):
    steps: Count = 3


class ExportConfig(Section):
    out: Place | None = None
    format: Literal["hf", "release", "safetensors"] = "hf"
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"


class Config(Section):
    task: str = "train"
    run_dir: Place = "${new_run_dir:}"
    seed: Index = 1234
    device: Literal["auto", "cpu", "cuda"] = "auto"
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    parallel: ParallelConfig = ParallelConfig()
    ddp: DdpConfig = DdpConfig()
    precision: PrecisionConfig = PrecisionConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    clip: ClipConfig = ClipConfig()
    ema: EmaConfig = EmaConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    launcher: LauncherConfig = LauncherConfig()
    wandb: WandbConfig = WandbConfig()
    profile: ProfileConfig = ProfileConfig()
    verify: VerifyConfig = VerifyConfig()
    prepare: PrepareConfig = PrepareConfig()
    samples: SamplesConfig = SamplesConfig()
    export: ExportConfig = ExportConfig()
    generate: GenerateConfig = GenerateConfig()
    serve: ServeConfig = ServeConfig()
    plan: PlanConfig = PlanConfig()

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed
