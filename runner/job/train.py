"""`task=train`: on each rank, build the trainer, the data and the callbacks, resume, and loop."""

import contextlib
import functools
import logging
import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.checkpoint.manifest import FAILED, Manifest
from runner.config import batches, keys
from runner.config.schema import Config
from runner.config.timeline import LENGTHS
from runner.distributed.mesh import Mesh
from runner.errors import DivergedError, InputError, SignalledError, amended
from runner.inference.codec import Codec
from runner.job.build import load_trainer
from runner.job.prepare import Job
from runner.job.resume_checks import check_continuation, code_versions, held_out_fingerprints
from runner.launch.ranks import is_rank_0
from runner.pipeline.model import Model
from runner.resolve.sources import source_of
from runner.tracking.logs import rank_log
from runner.tracking.metrics import METRICS, last_value
from runner.tracking.run_folder import CONFIG, exclusive, write_config
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.train.benchmarks import prepare_benchmarks
from runner.train.benchmarks.base import Benchmark
from runner.train.callbacks.checkpointing import Checkpointing
from runner.train.callbacks.diagnostics import Diagnostics
from runner.train.callbacks.evaluation import Sampling, Validation
from runner.train.callbacks.outcome import Outcome, StopOnSignal
from runner.train.callbacks.profiling import Profiling
from runner.train.callbacks.recording import Recording
from runner.train.callbacks.speed import Speedometer
from runner.train.callbacks.users import UserCallbacks, callback_classes
from runner.train.data import TrainingData
from runner.train.divergence import overflowed_weight
from runner.train.loop import Run, train_loop
from runner.train.state import Stateful

log = logging.getLogger(__name__)

RANKS_SHOWN = 16


def launch(job: Job, asked: Config) -> float | None:
    """Check what needs torch, lock the run's folder, and start the ranks on `train`."""
    began = time.monotonic()
    codec = Codec.of(job.config.model, job.tokenizer)
    with amended(subject="generate.during_training"):
        for prompt in job.config.generate.during_training:
            codec.encode(prompt)
    callback_classes(job.config)
    benchmarks = prepare_benchmarks(job.config, job.tokenizer)

    with exclusive(Path(job.config.run_dir)) if is_rank_0() else contextlib.nullcontext():
        # Another launch may have saved a checkpoint meanwhile.
        if (source := source_of(job.config)) and source.key == "run_dir":
            job = replace(job, source=source.fetched(job.config))
        check_continuation(job, benchmarks)
        if is_rank_0():
            _record_extension(asked)
        return job.run(functools.partial(train, benchmarks=benchmarks, began=began))


def train(
    job: Job, mesh: Mesh, benchmarks: Sequence[Benchmark], began: float | None = None
) -> float | None:
    """What each rank does. Returns, on rank 0, the last validation loss.

    The start's GPU-hours count from the `time.monotonic()` at which it `began`, or else from now.
    """
    run_dir = Path(job.config.run_dir)
    with rank_log(run_dir, mesh.rank):
        _train(job, mesh, benchmarks, began or time.monotonic())
    return last_value(run_dir, "valid/loss") if mesh.rank == 0 else None


def _train(job: Job, mesh: Mesh, benchmarks: Sequence[Benchmark], began: float) -> None:
    config, users = job.config, UserCallbacks(job.config, mesh)
    data = TrainingData(config, job.data)
    signals, recording, validation = StopOnSignal(), Recording(began), Validation(data, benchmarks)
    outcome = Outcome(validation)
    callbacks = [  # each declares its `order`
        signals,
        Speedometer(config, mesh),
        *([Diagnostics(every)] if (every := config.diagnostics.every) else []),
        validation,
        users,
        recording,
        outcome,
        Sampling(job.tokenizer, recording.write_samples),
        Profiling(),
    ]
    besides_trainer = data, *callbacks, *users.callbacks.values()
    states = [each for each in besides_trainer if isinstance(each, Stateful)]
    trainer, of_weights = load_trainer(job, mesh, states)

    run = Run(trainer)
    if run.is_ending:
        _explain_idle_run(job, run)
        return
    if mesh.rank == 0:
        write_config(config)
    _show_layout(config, run.model)
    data.start(trainer.progress, mesh)
    data.iterators.describe()
    manifest = _manifest(job, run, benchmarks, of_weights)
    states = [*trainer.states, *states]
    callbacks.append(Checkpointing(states, manifest, job.tokenizer, outcome, recording.sync))
    train_loop(run, data.train, callbacks)

    users.raise_failure()
    _log_ending(config, run.step, run.last_step)
    if signals.signal and run.step < run.last_step:
        raise SignalledError(signals.signal)


def _record_extension(config: Config) -> None:
    """Give the job record a longer run's length now, as the run may end without recording it."""
    records, values = JobRecords(Path(config.run_dir), config.task), keys.values(config)
    spec = records.read(JobSpec)
    if spec and any((values[key] or 0) > (spec.config.get(key) or math.inf) for key in LENGTHS):
        records.open(JobSpec(config=values, asked=spec.asked, swept=spec.swept, cwd=spec.cwd))


def _manifest(
    job: Job, run: Run, benchmarks: Sequence[Benchmark], of_weights: dict[str, Any]
) -> Manifest:
    """What stays the same throughout a launch."""
    return Manifest(
        step=run.step,
        config=keys.values(job.config),
        code=code_versions(job.config),
        tokenizer=job.tokenizer.fingerprint,
        data=job.data.fingerprint,
        **of_weights,
        state={
            "valid_data": held_out_fingerprints(job, benchmarks),
            "has_prompts": job.data.has_prompts,
            "working_folder": str(Path.cwd()),  # from which the config's paths start
        },
    )


def _explain_idle_run(job: Job, run: Run) -> None:
    """Say why there is no step to take, as an error unless the run has simply got that far."""
    run_dir = Path(job.config.run_dir)
    if run.step < run.last_step:
        log.info("%s is at step %d, so train.stop_at leaves nothing to do", run_dir, run.step)
        return
    if job.origin is not None and job.origin.key != "run_dir":
        raise InputError(
            f"{job.origin.key}={job.origin.path} is at step {run.step}, and this run would "
            f"end at step {run.last_step}; give a greater length, or an earlier checkpoint"
        )
    saved = job.origin.peek().manifest.state if job.origin else {}
    if cause := saved.get(FAILED) or overflowed_weight(run.model):
        raise DivergedError(f"{run_dir} has ended already, and failed: {cause}")
    log.info("%s is already finished, at step %d; a greater length extends it", run_dir, run.step)


def _log_ending(config: Config, step: int, last: int) -> None:
    run_dir = shlex.quote(config.run_dir)
    if step < last:
        log.info("Stopped after step %d. To resume: python -m runner run_dir=%s", step, run_dir)
        return
    written = (Path(config.run_dir) / name for name in (CONFIG, METRICS, "checkpoints", "logs"))
    log.info("Finished, and wrote:\n  %s", "\n  ".join(map(str, written)))
    if prompts := config.generate.during_training:
        command = (
            f"task=generate checkpoint.load={run_dir} generate.prompt={shlex.quote(prompts[0])}"
        )
        log.info("For more text:\n  python -m runner %s", command)


def _show_layout(config: Config, model: Model) -> None:
    """All ranks call it. The console shows the first ranks, and the logs hold all."""
    mesh, layout = model.mesh, config.parallel
    layers = " + ".join(
        " … ".join(dict.fromkeys([s.names[0], s.names[-1]])) for s in model.stages()
    )
    held = sum(math.prod(map(len, shard.placement.box)) for shard in model.shards)
    place = ", ".join(f"{axis} {layout.coordinate(mesh.rank, axis)}" for axis in layout.grid)
    line = f"{place}  {held:>13,} parameters  {layers}"
    sizes = {shard.name: math.prod(shard.placement.shape) for shard in model.shards}
    is_first_copy = mesh.tp.rank == mesh.replicas.rank == 0
    ranks = mesh.host.all_gather_object((line, sizes if is_first_copy else {}))
    total = sum({name: size for _, sizes in ranks for name, size in sizes.items()}.values())
    grid = " × ".join(f"{axis}={size}" for axis, size in layout.grid.items())
    log.info(
        "%s with %s parameters on %s (%s, %s), %s, in micro-batches of %d",
        *(config.model.name, f"{total:,}", grid),
        *(mesh.device.type, config.precision.name),
        *("compiled" if config.train.compile else "not compiled", batches.micro_batch(config)),
    )
    cut = batches.Cut(config.train.global_batch, batches.micro_batch(config), layout.dp)
    if more := cut.micro_batches % layout.dp:
        log.info(
            "  the replicas share a step's %d micro-batches unevenly: %d × %d + %d × %d",
            *(cut.micro_batches, more, cut.fullest, layout.dp - more, cut.fullest - 1),
        )
    for rank, (line, _) in enumerate(ranks):
        log.log(logging.INFO if rank < RANKS_SHOWN else logging.DEBUG, "  rank %d: %s", rank, line)
