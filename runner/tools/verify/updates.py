"""Comparing the optimizer's update on a layout with that of a single process.

A few steps of warm-up barely move the loss, so a wrong update wouldn't show in it. Instead both
take one more step from the same random weights and gradients, which leaves the model useless.
"""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from runner.checkpoint.loading import part_of
from runner.checkpoint.manifest import Stored, index_by_name
from runner.checkpoint.tensors import read_part, write_parts
from runner.distributed.initial import Initial, key_of
from runner.tools.verify.comparison import TOLERANCES, tolerance_of
from runner.train.trainer import Trainer

log = logging.getLogger(__name__)

ELEMENTWISE = ("adamw", "sgd")  # their updates can't depend on the layout
Updated = Mapping[str, Stored]  # where the reference's updated weights are saved


def save_update(trainer: Trainer, folder: Path) -> Updated:
    """Take the step in the single process, and save its result."""
    if trainer.config.optim.name in ELEMENTWISE:
        return {}
    _step_from_random_values(trainer)
    parts = {shard.name: part_of(shard) for shard in trainer.model.trainable}
    return index_by_name(write_parts(parts, folder, "updated"))


def update_problems(trainer: Trainer, folder: Path, saved: Updated) -> Iterator[str]:
    """Take the step on the layout. All ranks must call it."""
    if not saved:
        return
    _step_from_random_values(trainer)
    mine = []
    for shard in trainer.optimizer.shards:
        expected = part_of(shard, torch.empty_like(shard.value))
        read_part(folder, shard.name, saved[shard.name], expected)
        error = (shard.value - expected.values).norm() / expected.values.norm().clamp(min=1e-30)
        mine.append((error.nan_to_num(torch.inf).item(), shard.name))
    error, name = max(pair for own in trainer.mesh.host.all_gather_object(mine) for pair in own)
    tolerance, matrices = tolerance_of(trainer.config), trainer.optimizer.matrices
    if matrices is not None and matrices.dtype == torch.bfloat16:
        tolerance = max(tolerance, TOLERANCES["bf16"])
    log.info("  %-14s %.1e", "update", error)
    if error > tolerance:
        yield (
            f"optim.name={trainer.config.optim.name} updates {name} differently ({error:.1e}); an "
            "optimizer must work element by element, or ask for whole_matrices"
        )


def _step_from_random_values(trainer: Trainer) -> None:
    """The learning rate is 1, so the new weights are mostly the update."""
    with trainer.model.changing_weights():
        for shard in trainer.optimizer.shards:
            for tensor, std in ((shard.value, 0.02), (shard.grad, 1.0)):
                key = key_of(shard.name, str(std))
                Initial(std=std).fill(tensor, shard.box, shard.placement.shape, key)
    trainer.optimizer.step(1.0)
    trainer.model.data_parallel.wait_for_weights()
