"""What each rank does in `task=verify`.

1. Rank 0 trains a few steps as one plain process, and saves a `Reference` to a shared folder.
2. All ranks train the same steps on the layout, with their routers and rollouts following the
   reference's.
3. All ranks compare the two (`comparison.py`), and return the same list of differences.
"""

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from runner.config import batches, keys
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.config.timeline import phase_configs
from runner.data.sample import Samples
from runner.distributed.mesh import Mesh
from runner.errors import DivergedError, InputError
from runner.job.build import start_trainer
from runner.job.prepare import Job
from runner.tools.verify.comparison import (
    Checksums,
    Reference,
    drifted_copies,
    gradient_errors,
    judge,
    tolerance_of,
    update_problems,
)
from runner.tools.verify.rollouts import RolloutFollower
from runner.tools.verify.routing import Follower, record_choices
from runner.train.data import TrainingData
from runner.train.divergence import explain_step, has_blown_up, overflowed_weight
from runner.train.trainer import StepStats, Trainer

# Enough for a dynamic loss scale to fall from 2^32 to where gradients are finite.
MOST_SKIPPED_STEPS = 40


def verify(job: Job, mesh: Mesh) -> list[str]:
    """Returns what differs. Rank 0 first runs the one-process reference and saves its gradients."""
    with _shared_folder(job.config, mesh) as folder:
        reference = _run_reference(job, mesh, folder) if mesh.rank == 0 else None
        reference = mesh.host.all_gather_object(reference)[0]
        assert reference is not None
        if reference.divergence is not None:
            raise _diverged(reference.divergence)
        if reference.gradient_step is None:
            raise InputError(
                f"the gradient is zero in all {len(reference.steps)} steps, which leaves nothing "
                "to compare. Under objective=grpo, completions with equal rewards cause this; "
                "raise verify.steps or train.global_batch"
            )
        data = TrainingData(job.config, job.data)
        trainer, errors = start_trainer(job, mesh, [data]), {}
        routers = Follower(trainer.model, reference.choices)
        if job.config.train.compile:
            trainer.model.compile_blocks()  # again, or the routers' hooks would keep layers eager
        steps: list[StepStats] = []
        checksums: Checksums = []
        rollouts = RolloutFollower(mesh, reference.rollouts)
        for _, stats in _steps(trainer, data, checksums, rollouts.replaced):
            if len(steps) == reference.gradient_step:
                errors = gradient_errors(trainer.model, stats, reference)
            steps.append(stats)
        drifted = drifted_copies(trainer.model)
        tolerance = tolerance_of(trainer)
        flips = routers.flips()
        found = judge(tolerance, reference, steps, errors, drifted, flips, checksums)
        found += update_problems(trainer, reference)
        found += rollouts.problems(tolerance)
        # A run that blows up amplifies rounding, but can't explain other first gradients.
        if found and not drifted and max(errors.values(), default=math.inf) <= tolerance:
            losses = [step.loss for step in reference.steps if step.labelled]
            if losses and has_blown_up(max(losses), losses[0]):
                raise _diverged(f"its loss rises from {losses[0]:.4g} to {max(losses):.4g}")
        return found


def _run_reference(job: Job, mesh: Mesh, folder: Path) -> Reference:
    plain = {
        "parallel": ParallelConfig().model_dump(),
        "ddp.shard_size": None,
        "train.micro_batch": math.gcd(*map(batches.micro_batch, phase_configs(job.config))),
        "train.recompute": False,
        "train.compile": False,
    }
    job = replace(job, config=keys.replace(job.config, plain))
    data = TrainingData(job.config, job.data)
    trainer = start_trainer(job, Mesh(job.config.parallel, device=mesh.device), [data])
    reference = Reference(folder)
    record_choices(trainer.model, reference.choices)

    def recorded(drawn: Samples) -> Samples:
        reference.rollouts.append(dict(drawn))
        return drawn

    for samples, stats in _steps(trainer, data, reference.checksums, recorded):
        reference.add(trainer.model, stats)
        if not (math.isfinite(stats.loss) and (stats.finite or trainer.scaler.can_fall)):
            cause = explain_step(trainer, samples, stats.loss)
            reference.divergence = f"in step {trainer.progress.step + 1}, {cause}"
            return reference
    if not any(stats.finite for stats in reference.steps):
        reference.divergence = "fp16 overflowed in every step"
    else:
        reference.divergence = overflowed_weight(trainer.model)
    reference.add_update(trainer)
    return reference


def _steps(
    trainer: Trainer,
    data: TrainingData,
    checksums: Checksums,
    on_drawn: Callable[[Samples], Samples],
) -> Iterator[tuple[Samples, StepStats]]:
    """Each step between backward and update: `verify.steps` finite ones in each phase.

    Samples that the objective draws pass through `on_drawn`.
    """
    config = trainer.config
    for start in trainer.timeline.phase_starts(trainer.progress).values():
        if start.step > trainer.progress.step:
            trainer.progress = start
        data.start(trainer.progress, trainer.mesh)
        applied = skipped = 0
        while applied < config.verify.steps and skipped < MOST_SKIPPED_STEPS:
            samples = trainer.objective.draw(read := next(data.train))
            samples = read if samples is read else on_drawn(samples)
            yield samples, (stats := trainer.backward(samples))
            trainer.update(stats)
            checksums.append(trainer.weight_metrics)
            applied, skipped = applied + stats.finite, skipped + (not stats.finite)


@contextlib.contextmanager
def _shared_folder(config: Config, mesh: Mesh) -> Iterator[Path]:
    """A temporary folder beside `run_dir`, as that is on a disk that all ranks can reach."""
    with contextlib.ExitStack() as stack:
        name = ""
        if mesh.rank == 0:
            parents = Path(config.run_dir).absolute().parents
            place = next((p for p in parents if p.is_dir() and os.access(p, os.W_OK)), None)
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix=".verify-", dir=place))
        yield Path(mesh.host.all_gather_object(name)[0])
        mesh.host.all_gather_object(None)


def _diverged(cause: str) -> DivergedError:
    return DivergedError(
        f"this run diverges even in one process, so its layout can't be judged: {cause}. "
        "Try a lower optim.lr"
    )
