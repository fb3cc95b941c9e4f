"""Building each rank's model or trainer, and loading the state that the job starts from."""

import functools
import logging
from collections.abc import Sequence

from runner.assembly import get_model
from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import Weights, read_shards
from runner.config.task import Purpose
from runner.distributed.mesh import Mesh
from runner.job.layer_checks import check_split_before_first_pass
from runner.job.prepare import Job
from runner.lora.layers import is_adapter
from runner.lora.sources import with_added_tokens
from runner.pipeline.model import Model
from runner.train.state import Stateful
from runner.train.trainer import Trainer

log = logging.getLogger(__name__)


def start_model(job: Job, mesh: Mesh, *, wrap_with_ddp: bool = False) -> Model:
    """The model with the weights of the job's source or, without one, its initial ones."""
    return load_model(job, mesh, wrap_with_ddp=wrap_with_ddp, inference=not wrap_with_ddp)[0]


def load_model(
    job: Job, mesh: Mesh, *, wrap_with_ddp: bool = False, inference: bool = False
) -> tuple[Model, Checkpoint | None]:
    """`start_model`, and the checkpoint that its weights came from."""
    fresh = job.source is None
    model = get_model(
        job.config, mesh, wrap_with_ddp=wrap_with_ddp, initialize=fresh, inference=inference
    )
    check_split_before_first_pass(model, job.config)
    if job.source is None:
        return model, None
    _load_base(job, model)

    def read(weights: Weights) -> None:
        read_shards(model.shards, with_added_tokens(weights, job.config, job.origin))

    checkpoint = job.source.load(job.config, mesh.host, read)
    model.broadcast_weights()
    return model, checkpoint


def start_trainer(job: Job, mesh: Mesh, also: Sequence[Stateful] = ()) -> Trainer:
    """The trainer, ready for the job's first step. A resume restores `also` too."""
    trainer = build_trainer(job, mesh)
    resume(job, mesh, [*trainer.states, *also])
    return trainer


def build_trainer(job: Job, mesh: Mesh) -> Trainer:
    """The trainer of a new run, or one for `resume` to fill."""
    if job.origin is None or not job.origin.whole_state:
        return Trainer(job.config, start_model(job, mesh, wrap_with_ddp=True))
    trainer = Trainer(job.config, get_model(job.config, mesh, initialize=False))
    check_split_before_first_pass(trainer.model, job.config)
    _load_base(job, trainer.model)
    return trainer


def resume(job: Job, mesh: Mesh, states: Sequence[Stateful]) -> None:
    """Restore `states` from the newest intact checkpoint, if the job continues a run."""
    if job.origin is None or not job.origin.whole_state:
        return

    def read(checkpoint: Checkpoint) -> None:
        for state in states:
            state.read(checkpoint)

    checkpoint = job.origin.open(job.config, mesh.host, read)
    log.info("resuming from step %d of %s", checkpoint.manifest.step, checkpoint.folder)
    for state in states:
        state.restore(checkpoint)


def _load_base(job: Job, model: Model) -> None:
    if job.base is not None:
        shards = [shard for shard in model.shards if not is_adapter(shard.name)]
        use = functools.partial(read_shards, shards, base_too=True)
        model.base = job.base.load(job.config, model.mesh.host, use)
        if job.config.purpose is Purpose.TRAIN and model.mesh.rank == 0:
            job.base.keep_in(job.config.run_dir)
