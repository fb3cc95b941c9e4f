"""Measurements through `torch.cuda`, which real and emulated GPUs both answer."""

import warnings

import torch

from runner.assembly import get_model
from runner.train.trainer import Trainer
from tests.support.observing import some_samples


def host_syncs(work):
    """Where `work()` made the host wait for the GPU."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [w for w in caught if "called a synchronizing CUDA operation" in str(w.message)]
    return [f"{warning.filename}:{warning.lineno}" for warning in syncs]


def syncs_of_a_step(mesh, config):
    trainer = Trainer(config, get_model(config, mesh))
    samples = some_samples(config, config.train.global_batch // mesh.dp.size)
    trainer.update(trainer.backward(samples))
    return host_syncs(lambda: trainer.update(trainer.backward(samples)))
