"""Building each rank's model or trainer, and loading the state that the job starts from."""

import functools
import logging
from collections.abc import Callable

from runner.assembly import get_model
from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import load_checkpoint, load_weights, part_of
from runner.checkpoint.pretrained import PretrainedWeights
from runner.config.task import task_named
from runner.job.prepare import Job
from runner.parallel.mesh import Mesh
from runner.parallel.model import Model
from runner.training.state import read_tensors, restore
from runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def load_origin(job: Job, mesh: Mesh, load: Callable[[Checkpoint], None]) -> Checkpoint:
    assert job.origin is not None
    resumes = job.origin.key == "run_dir" and task_named(job.config.task).owns_run_dir
    return load_checkpoint(job.origin.key, job.origin.path, mesh.host, load, repair=resumes)


def start_model(job: Job, mesh: Mesh, *, wrap_with_ddp: bool = False) -> Model:
    """The model with a checkpoint's weights, or the pretrained ones, or its initial ones."""
    return load_model(job, mesh, wrap_with_ddp=wrap_with_ddp, inference=not wrap_with_ddp)[0]


def load_model(
    job: Job, mesh: Mesh, *, wrap_with_ddp: bool = False, inference: bool = False
) -> tuple[Model, Checkpoint | None]:
    """`start_model`, and the checkpoint that its weights came from."""
    fresh, checkpoint = job.origin is None and not job.pretrained, None
    model = get_model(
        job.config, mesh, wrap_with_ddp=wrap_with_ddp, initialize=fresh, inference=inference
    )
    if job.origin is not None:
        which = job.config.checkpoint.weights
        checkpoint = load_origin(job, mesh, lambda found: load_weights(found, model.shards, which))
        log.info("loaded the %s weights of %s", which, checkpoint.folder)
    elif job.pretrained:
        weights = PretrainedWeights(job.pretrained, job.config.model)
        for shard in (shard for shard in model.shards if shard.counted and shard.value.numel()):
            weights.read(shard.name, part_of(shard))
        log.info("loaded the weights of %s", job.config.model.pretrained)
    if not fresh:
        model.broadcast_weights()
    return model, checkpoint


def start_trainer(job: Job, mesh: Mesh) -> Trainer:
    if job.origin is None or not job.origin.whole_state:
        return Trainer(job.config, start_model(job, mesh, wrap_with_ddp=True))
    trainer = Trainer(job.config, get_model(job.config, mesh, initialize=False))
    checkpoint = load_origin(job, mesh, functools.partial(read_tensors, trainer))
    log.info("resuming from step %d of %s", checkpoint.manifest.step, checkpoint.folder)
    restore(trainer, checkpoint)
    return trainer
