"""Building each rank's model or trainer, and loading the state that the job starts from."""

import logging
from collections.abc import Sequence
from typing import Any

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.job.layer_checks import check_split_before_first_pass
from runner.job.prepare import Job
from runner.nn.kl import Divergence
from runner.pipeline.model import Model
from runner.pipeline.teacher import Teacher
from runner.resolve.teacher import beside, naming_the_teacher
from runner.train.objectives import objective_of
from runner.train.objectives.base import TrainingObjective
from runner.train.objectives.distill import Distillation
from runner.train.state import Stateful
from runner.train.trainer import Trainer
from runner.weights.fingerprint import Fingerprinted, FingerprintedWeights
from runner.weights.readers import read_shards
from runner.weights.source import Weights

log = logging.getLogger(__name__)


def start_model(job: Job, mesh: Mesh) -> Model:
    """The model for inference, with the weights of the job's source or else its initial ones."""
    return load_model(job, mesh, inference=True)[0]


def load_model(
    job: Job,
    mesh: Mesh,
    *,
    wrap_with_ddp: bool = False,
    inference: bool = False,
    frozen: bool = False,
) -> tuple[Model, Weights | None]:
    """The model, and the weights that it was loaded from. The flags are `get_model`'s."""
    config, fresh = job.config, job.source is None
    model = get_model(
        config,
        mesh,
        wrap_with_ddp=wrap_with_ddp,
        initialize=fresh,
        inference=inference,
        frozen=frozen,
    )
    check_split_before_first_pass(model, config)
    if job.source is None:
        return model, None
    for attempt in job.source.attempts(config, mesh.host):
        with attempt as weights:
            read_shards(model.shards, weights)
    model.broadcast_weights()
    _check_loaded(model, job)
    return model, weights


def start_objective(job: Job, model: Model) -> TrainingObjective:
    objective = objective_of(job.config, model.mesh, job.tokenizer)
    if isinstance(objective, Distillation):
        objective.teacher = _start_teacher(job, model.mesh)
    return objective


def start_trainer(job: Job, mesh: Mesh, also: Sequence[Stateful] = ()) -> Trainer:
    """The trainer, ready for the job's first step. A resume restores `also` too."""
    return load_trainer(job, mesh, also)[0]


def load_trainer(job: Job, mesh: Mesh, also: Sequence[Stateful]) -> tuple[Trainer, dict[str, Any]]:
    """`start_trainer`, and the `manifest_fields` of its weights, whose files are then unmapped."""
    if job.source is None or not job.resumes:
        model, weights = load_model(job, mesh, wrap_with_ddp=True)
        fields = weights.manifest_fields() if weights else {}
        return Trainer(job.config, model, start_objective(job, model)), fields
    model = get_model(job.config, mesh, initialize=False)
    trainer = Trainer(job.config, model, start_objective(job, model))
    check_split_before_first_pass(model, job.config)
    states = [*trainer.states, *also]
    for attempt in job.source.attempts(job.config, mesh.host):
        with attempt as weights:
            checkpoint = weights.checkpoint
            assert checkpoint is not None
            read_shards(model.shards, weights)
            for state in states:
                state.read(checkpoint, model)
    assert weights is not None and checkpoint is not None
    log.info("resuming from step %d of %s", checkpoint.manifest.step, checkpoint.folder)
    for state in states:
        state.restore(checkpoint)
    _check_loaded(model, job)
    return trainer, weights.manifest_fields()


def _start_teacher(job: Job, mesh: Mesh) -> Teacher:
    """It is sharded if the student is: both must need fillers alike."""
    assert job.teacher is not None
    student, source = job.config, job.teacher.source
    config = beside(student, job.teacher.config)
    with naming_the_teacher(student):
        own_job = Job(config, Fingerprinted(source.key, source.path, source), job.tokenizer, None)
        model, weights = load_model(own_job, mesh, inference=True, frozen=student.purpose.optimizes)
        assert isinstance(weights, FingerprintedWeights)
        job.teacher.check_fingerprint(weights.fingerprint)
    compiles = student.train.compile is True and student.purpose.optimizes
    if compiles and config.model.family.built_of_our_parts:
        model.compile_blocks()
    kl = Divergence(job.teacher.shared_ids, compiled=compiles and not student.train.exact)
    return Teacher(model, kl, weights.fingerprint)


def _check_loaded(model: Model, job: Job) -> None:
    if job.config.model.transformers is not None:
        from runner.job.fallback_check import check_fallback  # which imports `transformers`

        check_fallback(model, job.config)
