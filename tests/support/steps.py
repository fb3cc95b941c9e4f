"""Samples to train on, and single training steps in the test's process or on ranks."""

import numpy as np

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.distributed.norms import clip_grad_norm
from runner.train.trainer import Trainer
from tests.support import (
    pieces,
    tiny_config,
)

PLAIN_UPDATES = "schedule.name=constant", "schedule.warmup_steps=0", "clip.max_norm=null"


def uneven_samples(vocabulary):
    generator = np.random.default_rng(0)
    tokens, labels = generator.integers(vocabulary, size=(2, 12, 16))
    labels[generator.random(labels.shape) < np.linspace(0, 0.9, 12)[:, None]] = -100
    labels[2:4] = -100  # a whole micro-batch
    return {"tokens": tokens, "labels": labels, "sample_ids": np.arange(12)}


def one_step(mesh, config):
    model = get_model(config, mesh)
    samples = uneven_samples(config.model.vocab_size)
    mine = {name: np.split(array, mesh.dp.size)[mesh.dp.rank] for name, array in samples.items()}
    found = Trainer(config, model).backward(mine)
    raw = pieces(model.trainable, lambda shard: shard.grad * found.unscale)
    clip_grad_norm(model.trainable, found.norm, config.clip, found.unscale)
    return found, pieces(model.shards), raw, pieces(model.trainable, lambda shard: shard.grad)


def my_samples(mesh):
    size = 12 // mesh.dp.size
    return {k: v[mesh.dp.rank * size :][:size] for k, v in uneven_samples(257).items()}


def trainer_of(*overrides):
    config = tiny_config("model.layers=1", *overrides)
    return Trainer(config, get_model(config, Mesh(config.parallel)))
