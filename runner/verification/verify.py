"""What each rank does in `task=verify`."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from runner.config import batches, keys
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.config.timeline import phase_configs
from runner.data.iterators import Share, build_train_valid_test_data_iterators
from runner.job.build import start_trainer
from runner.job.prepare import Job
from runner.job.resume_checks import blend_phases
from runner.parallel.mesh import Mesh
from runner.training.trainer import CHECKSUM, Gradients, Trainer
from runner.verification import comparison
from runner.verification.comparison import Reference
from runner.verification.routing import Follower, record_choices
from runner.verification.updates import save_update, update_problems

# Enough for a dynamic loss scale to fall from 2^32 to where gradients are finite.
MOST_SKIPPED_STEPS = 40


def verify(job: Job, mesh: Mesh) -> list[str]:
    """Returns what differs. Rank 0 first runs the one-process reference and saves its gradients."""
    with _shared_folder(job.config, mesh) as folder:
        reference = _run_reference(job, mesh, folder) if mesh.rank == 0 else None
        reference = mesh.host.all_gather_object(reference)[0]
        assert reference is not None
        trainer, errors = start_trainer(job, mesh), {}
        routers = Follower(trainer.model, reference.choices)
        if (
            job.config.train.compile
        ):  # again, or the routers' new hooks would keep their layers eager
            trainer.model.compile_blocks()
        steps: list[Gradients] = []
        checksums: list[float] = []
        for gradients in _steps(job, trainer, checksums):
            if len(steps) == reference.gradient_step:
                errors = comparison.gradient_errors(trainer.model, gradients, reference)
            steps.append(gradients)
        drifted = comparison.drifted_copies(trainer.model)
        flips = routers.flips()
        found = comparison.judge(job.config, reference, steps, errors, drifted, flips, checksums)
        return [*found, *update_problems(trainer, folder, reference.updated)]


def _run_reference(job: Job, mesh: Mesh, folder: Path) -> Reference:
    plain = {
        "parallel": ParallelConfig().model_dump(),
        "ddp.shard_size": None,
        "train.micro_batch": math.gcd(*map(batches.micro_batch, phase_configs(job.config))),
        "train.recompute": False,
        "train.compile": False,
    }
    job = replace(job, config=keys.replace(job.config, plain))
    trainer = start_trainer(job, Mesh(job.config.parallel, device=mesh.device))
    reference = Reference(folder)
    record_choices(trainer.model, reference.choices)
    for gradients in _steps(job, trainer, reference.checksums):
        reference.add(trainer.model, gradients)
    reference.updated = save_update(trainer, folder)
    return reference


def _steps(job: Job, trainer: Trainer, checksums: list[float]) -> Iterator[Gradients]:
    """Each step's gradients before they are applied: `verify.steps` finite ones in each phase."""
    config, share = job.config, Share(trainer.mesh.dp.rank, trainer.mesh.dp.size)
    phases = blend_phases(job, trainer.progress)
    for start in trainer.timeline.phase_starts(trainer.progress).values():
        if start.step > trainer.progress.step:
            trainer.progress = start
        data = build_train_valid_test_data_iterators(
            config, job.data, trainer.progress, share, phases
        )
        applied = skipped = 0
        while applied < config.verify.steps and skipped < MOST_SKIPPED_STEPS:
            yield (gradients := trainer.backward(next(data.train)))
            if CHECKSUM in (row := trainer.update(gradients)):
                checksums.append(row[CHECKSUM])
            applied, skipped = applied + gradients.finite, skipped + (not gradients.finite)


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
