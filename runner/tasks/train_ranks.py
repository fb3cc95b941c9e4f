"""What each rank does in `task=train`."""

import logging
from pathlib import Path

from runner.checkpoint.manifest import Manifest
from runner.checkpoint.names import checkpoints_of
from runner.checkpoint.saving import Saver
from runner.config import batches, keys
from runner.config.errors import SignalledError
from runner.data.iterators import Share, build_train_valid_test_data_iterators
from runner.launch.signals import stop_requests
from runner.parallel.mesh import Mesh
from runner.parallel.spans import span
from runner.tasks.job import Job
from runner.tasks.start import start_trainer
from runner.tracking.layout import show_layout
from runner.tracking.logs import rank_log
from runner.tracking.metrics import METRICS, read_metrics
from runner.tracking.provenance import code_versions
from runner.tracking.recorder import Recorder
from runner.tracking.run_folder import CONFIG, write_config
from runner.training.loop import train_steps
from runner.training.state import numbers_of, tensors_of
from runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(job: Job, mesh: Mesh) -> float | None:
    config, run_dir = job.config, Path(job.config.run_dir)
    with rank_log(run_dir, mesh.rank):
        trainer = start_trainer(job, mesh)
        step = trainer.progress.step
        last = batches.last_step(config.train, step, trainer.progress.samples)
        if step >= last:
            log.info(
                "%s is already finished, at step %d; a greater length extends it", run_dir, step
            )
        elif step >= (config.train.stop_at or last):
            log.info("%s is at step %d, so train.stop_at leaves nothing to do", run_dir, step)
        else:
            _run(job, trainer, last)
    losses = (
        [row["valid/loss"] for row in read_metrics(run_dir) if "valid/loss" in row]
        if mesh.rank == 0
        else []
    )
    return losses[-1] if losses else None


def _run(job: Job, trainer: Trainer, last: int) -> None:
    config, mesh, progress = job.config, trainer.mesh, trainer.progress
    if mesh.rank == 0:
        write_config(config)
    show_layout(config, trainer.model)
    share = Share(mesh.dp.rank, mesh.dp.size)
    data = build_train_valid_test_data_iterators(config, job.data, progress, share)
    saver = Saver(checkpoints_of(config.run_dir), config.checkpoint, job.tokenizer, mesh)
    description = Manifest(
        step=0,
        config=keys.values(config),
        code=code_versions(config),
        tokenizer=job.tokenizer.fingerprint,
        data=job.data.fingerprint,
    )
    with stop_requests() as signalled, Recorder(config, mesh.rank, progress.step, last) as recorder:
        for step in train_steps(trainer, data, signalled):
            recorder.write(step.row)
            saver.raise_failure()
            if step.save:
                state = {"step": progress.step, "pinned": step.pin, "state": numbers_of(trainer)}
                with span("save"):
                    # Weights that give no finite gradient must not push good ones out.
                    prune = not step.row["train/skipped"]
                    manifest = description.model_copy(update=state)
                    saver.save(
                        tensors_of(trainer), manifest, prune=prune, before_commit=recorder.sync
                    )
        saver.wait()
        mesh.host.gather_objects(None)  # no rank may leave before the checkpoint counts
    ending = (
        "finished"
        if progress.step == last
        else "stopped; the same command with this run_dir goes on"
    )
    log.info("step %d: %s. In run_dir=%s:", progress.step, ending, config.run_dir)
    for name in (CONFIG, METRICS, "checkpoints", "logs"):
        log.info("  %s", Path(config.run_dir) / name)
    if step.signal and progress.step < last:
        raise SignalledError(step.signal)
