"""On the ranks: a model or a trainer with the state that the job starts from."""

import logging

from runner.assembly import get_model
from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import load_weights, open_checkpoint, part_of
from runner.checkpoint.pretrained import PretrainedWeights
from runner.parallel.mesh import Mesh
from runner.parallel.model import Model
from runner.tasks.job import Job
from runner.training.state import restore
from runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def open_origin(job: Job, mesh: Mesh) -> Checkpoint | None:
    if job.origin is None:
        return None
    resumes = job.origin.key == "run_dir" and job.config.task == "train"
    return open_checkpoint(job.origin.key, job.origin.path, mesh.host, repair=resumes)


def start_model(
    job: Job, mesh: Mesh, checkpoint: Checkpoint | None, *, wrap_with_ddp: bool = False
) -> Model:
    """The model with the weights of `checkpoint`, or the pretrained ones, or its initial ones."""
    fresh = checkpoint is None and not job.pretrained
    model = get_model(job.config, mesh, wrap_with_ddp=wrap_with_ddp, initialize=fresh)
    if checkpoint is not None:
        load_weights(checkpoint, model.shards, job.config.checkpoint.weights)
        log.info("loaded the %s weights of %s", job.config.checkpoint.weights, checkpoint.folder)
    elif job.pretrained:
        weights = PretrainedWeights(job.pretrained, job.config.model)
        for shard in model.shards:
            weights.read(shard.name, part_of(shard))
        log.info("loaded the weights of %s", job.config.model.pretrained)
    return model


def start_trainer(job: Job, mesh: Mesh) -> Trainer:
    checkpoint = open_origin(job, mesh)
    if checkpoint is None or job.origin is None or not job.origin.whole_state:
        return Trainer(job.config, start_model(job, mesh, checkpoint, wrap_with_ddp=True))
    trainer = Trainer(job.config, get_model(job.config, mesh, initialize=False))
    log.info("going on from step %d of %s", checkpoint.manifest.step, checkpoint.folder)
    restore(trainer, checkpoint)
    return trainer
