"""One step of training, and the state that steps change.

    samples = trainer.next_batch(data)  what the data gives, or what the objective draws for it
    stats = trainer.backward(samples)   forward and backward over the micro-batches, the gradients'
                                        reductions, and one all-gather of the step's scalars
    row = trainer.update(stats)         count the step; then unscale, clip and apply, or skip it

`samples` is this dp rank's share of the global batch, as arrays of [samples, ...]. After `backward`
each shard's `.grad` is complete, but still scaled (`StepStats.unscale`). Every rank has the same
`StepStats`, so all decide alike whether to skip: a batch without labels, a gradient that isn't
finite, or a spike. A skipped step still counts, and its samples are consumed.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass

from torch import Tensor

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import weight_parts
from runner.config import batches
from runner.config.schema import Config
from runner.config.timeline import Progress, Timeline
from runner.data.sample import Samples, cut_of
from runner.distributed.norms import clip_grad_norm
from runner.distributed.spans import span
from runner.nn.layer import AfterStep
from runner.pipeline.model import Model
from runner.pipeline.pipeline import Pipeline
from runner.train.ema import Ema
from runner.train.lr_schedule import LrSchedule
from runner.train.objectives import objective_of
from runner.train.objectives.base import TrainingObjective, evaluate
from runner.train.optimizer import Optimizer
from runner.train.skipping import LossScaler, SpikeDetector
from runner.train.state import Snapshot, Stateful, saved_progress

log = logging.getLogger(__name__)

RankValues = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class StepStats:
    """A global batch's loss, counts and gradient norm after backward, equal on all ranks."""

    samples: int
    tokens: int
    labelled: int  # the count that divides the loss
    loss: float
    norm: float
    unscale: float  # multiply `.grad` by this to get the gradient of `loss`
    statistics: dict[str, float]
    by_rank: dict[str, list[float]]  # each rank's `rank_values`

    @property
    def finite(self) -> bool:
        return math.isfinite(self.norm)


class Trainer(Stateful):
    """Runs training steps. Create it after loading the weights, as the EMA starts from them."""

    def __init__(
        self, config: Config, model: Model, objective: TrainingObjective | None = None
    ) -> None:
        self.config, self.model, self.mesh = config, model, model.mesh
        if config.train.compile is True:
            model.compile_blocks()
        self.pipeline = Pipeline(model)
        self.objective = objective or objective_of(config, model.mesh)
        self.objective.attach(self.pipeline)
        self.micro_batch = batches.micro_batch(config)  # of the first phase, and of validation
        self.timeline, self.progress = Timeline(config), Progress()
        self.optimizer = Optimizer(model, config.optim)
        self._measure_weights = model.mesh.numerics.weight_metrics(model.shards)
        self.weight_metrics: Mapping[str, float] = {}  # after the last update, such as a checksum
        self.lr_schedule = LrSchedule(config)
        self.scaler = LossScaler(config)
        self.ema = (
            None if config.ema.decay is None else Ema(model, config.ema.decay, config.ema.warmup)
        )
        self.tokens = 0
        self.skipped_in_a_row = 0
        self.has_updated = False  # in any launch of the run
        self.spikes = SpikeDetector()
        self.after_step = AfterStep(model, self.mesh.replicas)

    @property
    def current_micro_batch(self) -> int:
        return batches.micro_batch(self.timeline.config_at(self.progress))

    def next_batch(self, data: Iterator[Samples]) -> Samples:
        with span("data", "data"):
            return self.objective.draw(next(data))

    def backward(self, samples: Samples, rank_values: RankValues = dict) -> StepStats:
        """Compute the gradients of a global batch. `rank_values` are all-gathered with them."""
        model, mesh, objective = self.model, self.mesh, self.objective
        cut = cut_of(samples, self.current_micro_batch, mesh.dp.size)

        def in_global_batch(own: int) -> int:
            """From this rank's count of something that each sample has equally much of."""
            return own * cut.samples // len(samples["sample_ids"])

        # The loss's divisor is known only after the all-gather below. Until then a power of two
        # near it is used, which changes only the exponents of the gradients.
        divisor = 2 ** math.ceil(math.log2(in_global_batch(objective.capacity(samples))))
        loss_scale = self.scaler.scale / divisor
        model.data_parallel.zero_gradients(self.scaler.scale)
        inputs = objective.batches_of(samples, cut.micro_batch)
        output = self.pipeline.run(inputs, objective, loss_scale)
        with span("finish_gradients", "communication"):
            model.finish_gradients()

        statistics = [*model.statistics, *objective.statistics]
        terms: dict[str, list[Tensor]] = {name: [] for name in statistics}
        records = self.after_step.take_counts(output.records)
        for name, total in records if mesh.tp.rank == 0 else ():
            terms[name].append(total)
        terms["loss"] = output.results if mesh.is_loss_rank else []
        counters = objective.count, objective.labelled_tokens, objective.tokens
        counts = [count(samples) if mesh.is_loss_rank else 0 for count in counters]
        own = dict(zip(("terms", "labelled_tokens", "tokens"), counts, strict=True))
        numerics, p = mesh.numerics, self.config.clip.norm_type
        with span("grad_norm", "clip"):
            for_norm = numerics.norm_values(model.trainable, p, in_global_batch(len(inputs)))
        shared = rank_values()
        sums, table = numerics.gather_sums(terms, {**own, **for_norm, **shared})
        with span("grad_norm", "clip"):
            norm = numerics.norm(model.trainable, p, table)

        count, labelled_tokens, tokens = (int(table[name].sum()) for name in own)
        means = {name: sums[name] / max(1, labelled_tokens) for name in model.statistics}
        means |= {name: sums[name] / max(1, count) for name in objective.statistics}
        unscale = 1 / loss_scale / max(1, count)
        return StepStats(
            samples=cut.samples,
            tokens=tokens,
            labelled=count,
            loss=sums["loss"] / max(1, count),
            norm=norm * unscale,
            unscale=unscale,
            statistics={**means, **objective.step_metrics},
            by_rank={name: table[name].tolist() for name in shared},
        )

    def update(self, stats: StepStats) -> dict[str, float]:
        """Apply the gradients if they are finite and no spike, and return the step's metrics."""
        progress = self.timeline.after_step(self.progress, stats.samples)
        if progress.phase != self.progress.phase:
            self.spikes.reset()  # other data or batch sizes have other losses and norms
        self.progress, self.tokens = progress, self.tokens + stats.tokens
        lr = self.lr_schedule.at(progress)
        row = {
            "step": progress.step,
            "samples": progress.samples,
            "tokens": self.tokens,
            "train/loss": stats.loss,
            "train/grad_norm": stats.norm,
            "train/lr": lr,
            "train/skipped": not stats.finite,
            **stats.statistics,
        }
        if self.config.precision.name == "fp16":
            row["train/loss_scale"] = self.scaler.scale
        if stats.labelled:
            row["train/skipped"] = not self._try_step(stats, lr)
            self.scaler.update(overflow=not stats.finite)
        else:  # the batch has no loss, and weight decay and momentum must not act on it
            log.warning(
                "step %d has no labelled token, so it has no loss and makes no update. With "
                "prompts and completions, prompts longer than data.seq_len=%d cause this",
                progress.step,
                self.config.data.seq_len,
            )
            measured = {"train/loss", "train/grad_norm", *stats.statistics}
            row = {key: value for key, value in row.items() if key not in measured}
        self.weight_metrics = self._measure_weights()
        return {**row, **self.weight_metrics}

    def evaluate(self, samples: Iterable[Samples], micro_batch: int) -> dict[str, float]:
        """The training loss of `samples`, without gradients."""
        return evaluate(self.pipeline, samples, micro_batch, self.objective)

    @property
    def states(self) -> list[Stateful]:
        """What a checkpoint saves of the trainer."""
        parts = self, self.optimizer, self.ema, self.objective
        controls = self.lr_schedule, self.scaler, self.spikes
        return [each for each in (*parts, *controls) if each is not None]

    def save(self, snapshot: Snapshot) -> None:
        snapshot.tensors |= weight_parts(self.model.shards)
        snapshot.counters.update(asdict(self.progress), tokens=self.tokens)
        snapshot.values["skipped_in_a_row"] = self.skipped_in_a_row
        snapshot.values["has_updated"] = self.has_updated
        snapshot.values.setdefault("ema_updates", 0)  # for a resume that turns the EMA on

    def restore(self, checkpoint: Checkpoint) -> None:
        """The weights are read from the job's source, which also has those that aren't saved."""
        self.model.broadcast_weights()
        saved = checkpoint.manifest.state
        self.progress = saved_progress(checkpoint, self.config)
        self.tokens = saved["progress"]["tokens"]
        self.skipped_in_a_row, self.has_updated = saved["skipped_in_a_row"], saved["has_updated"]

    def _try_step(self, stats: StepStats, lr: float) -> bool:
        """Take the optimizer's step, or return False if it must be skipped."""
        if not stats.finite:
            if not (self.scaler.can_fall and math.isfinite(stats.loss)):
                self.skipped_in_a_row += 1  # not counted while the loss scale can still back off
            return False
        self.skipped_in_a_row = 0
        deviations = self.config.train.skip_spikes
        if deviations is not None and self.spikes.is_spike(stats.loss, stats.norm, deviations):
            log.warning(
                "step %d is skipped as a spike (train.skip_spikes): loss %.4g, gradient norm %.4g",
                self.progress.step,
                stats.loss,
                stats.norm,
            )
            return False
        with span("unscale_and_clip", "clip"):
            clip_grad_norm(self.optimizer.shards, stats.norm, self.config.clip, stats.unscale)
        with span("optimizer", "optimizer"):
            self.optimizer.step(lr)
            self.after_step()
        if self.ema is not None:
            with span("ema", "ema"):
                self.ema.update()
        self.has_updated = True
        return True
