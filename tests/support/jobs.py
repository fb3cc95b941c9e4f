"""Functions that these tests run on ranks, and the job that they run them with."""

import numpy as np
import torch
import yaml

from runner.cli.validation import validate
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.buckets import FsdpBucket
from runner.job.build import load_model, start_model, start_trainer
from runner.job.prepare import prepare_job
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.train.trainer import Trainer
from tests.support import pieces
from tests.support.steps import my_samples


def pretrained_job(source, *overrides):
    return job_of(f"model.pretrained={source}", *overrides)


def job_of(*overrides):
    overrides = ["device=cpu", "data.seq_len=16", *overrides]
    pairs = (item.split("=", 1) for item in overrides)
    config = keys.replace(
        Config(),
        {"task": "generate", "generate.prompt": ""}
        | {key: yaml.safe_load(value) for key, value in pairs},
    )
    return prepare_job(validate(config.model_dump(), overrides))


def logits(mesh, config, job, fields):
    batch = Batch({name: torch.from_numpy(array) for name, array in fields.items()})
    results = Pipeline(start_model(job, mesh)).run([batch], Objective()).results
    return results[0].numpy() if mesh.is_loss_rank else None


def gradients(mesh, config, job, samples):
    """The loss, the statistics and this rank's part of each raw gradient."""
    model, _ = load_model(job, mesh, wrap_with_ddp=True)
    mine = {name: np.split(array, mesh.dp.size)[mesh.dp.rank] for name, array in samples.items()}
    found = Trainer(config, model).backward(mine)
    return found, pieces(model.trainable, lambda shard: shard.grad * found.unscale)


def most_gathered(mesh, config, job):
    """The largest share of a fallback model's weights that FSDP has whole during a step."""
    trainer, gathered = start_trainer(job, mesh), []
    buckets = trainer.model.data_parallel.buckets
    assert all(isinstance(bucket, FsdpBucket) for bucket in buckets)

    def note(*_):
        gathered.append(sum(bucket.weights.untyped_storage().nbytes() for bucket in buckets))

    for module in trainer.model.layers()["model"].modules():
        module.register_forward_pre_hook(note)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: note() or x):
        trainer.backward(my_samples(mesh))
    return max(gathered) / sum(bucket.weights.nbytes for bucket in buckets)
