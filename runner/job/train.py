"""What each rank does in `task=train`."""

import logging
import shlex
from pathlib import Path

from runner.assembly import flops_per_token
from runner.checkpoint.manifest import Manifest
from runner.checkpoint.names import checkpoints_of
from runner.checkpoint.saving import Saver
from runner.config import batches, keys
from runner.config.schema import Config
from runner.data.iterators import Share, build_train_valid_test_data_iterators
from runner.errors import SignalledError
from runner.generation.during_training import sample
from runner.job.build import start_trainer
from runner.job.prepare import Job
from runner.launch.signals import stop_requests
from runner.parallel.mesh import Mesh
from runner.parallel.spans import span
from runner.tracking.layout import show_layout
from runner.tracking.logs import rank_log
from runner.tracking.metrics import METRICS, read_metrics
from runner.tracking.profiler import profiling
from runner.tracking.provenance import code_versions
from runner.tracking.recorder import Recorder
from runner.tracking.run_folder import CONFIG, write_config
from runner.tracking.speed import Speedometer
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
    speed = Speedometer(config, mesh, flops_per_token(config))
    code = code_versions(config)
    with (
        stop_requests() as signalled,
        Recorder(config, mesh.rank, progress.step, last) as recorder,
        Saver(checkpoints_of(config.run_dir), config.checkpoint, job.tokenizer, mesh) as saver,
        profiling(config.profile, trainer.model, Path(config.run_dir)) as next_profile_step,
        speed.stopwatch.running(),
    ):
        for step in train_steps(trainer, data, speed, signalled):
            with span("logging", "logging"):
                recorder.write(step.row)
            saver.raise_failure()
            if step.save:
                with span("save", "save"):
                    manifest = _manifest(job, trainer, code, step.pin)
                    saver.save(
                        tensors_of(trainer), manifest, keep=step.keep, before_commit=recorder.sync
                    )
            if step.validated:
                recorder.write_samples(progress.step, sample(trainer.model, job.tokenizer, config))
            next_profile_step()
    _say_where(config, progress.step, last)
    if step.signal and progress.step < last:
        raise SignalledError(step.signal)


def _manifest(job: Job, trainer: Trainer, code: dict[str, str], pinned: bool) -> Manifest:
    return Manifest(
        step=trainer.progress.step,
        pinned=pinned,
        config=keys.values(job.config),
        code=code,
        tokenizer=job.tokenizer.fingerprint,
        data=job.data.fingerprint,
        state=numbers_of(trainer),
    )


def _say_where(config: Config, step: int, last: int) -> None:
    run_dir = shlex.quote(config.run_dir)
    if step < last:
        log.info("Stopped after step %d. The same command with run_dir=%s goes on.", step, run_dir)
        return
    written = (Path(config.run_dir) / name for name in (CONFIG, METRICS, "checkpoints", "logs"))
    log.info("Finished, and wrote:\n  %s", "\n  ".join(map(str, written)))
    if prompts := config.generate.during_training:
        command = (
            f"task=generate checkpoint.load={run_dir} generate.prompt={shlex.quote(prompts[0])}"
        )
        log.info("For more text:\n  python -m runner %s", command)
