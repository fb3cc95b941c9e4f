"""Comparing a layout with a single-process reference: steps, gradients, copies and the update.

The reference saves its first finite gradients, and each rank of the layout reads its own part.

A few steps of warm-up barely move the loss, so a wrong update wouldn't show in it. Instead both
take one more step from the same random weights and gradients, which leaves the model useless.
"""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from runner.checkpoint.manifest import StoredTensor, index_by_name
from runner.checkpoint.tensors import part_of, read_part, write_parts
from runner.data.sample import Samples
from runner.distributed.initial import Initial, key_of
from runner.distributed.placement import Shard
from runner.pipeline.model import Model
from runner.tools.verify.routing import Choices, Flips
from runner.train.trainer import StepStats, Trainer

log = logging.getLogger(__name__)

# Relative differences that rounding explains. In half precision they are a few units of the
# format's last place: 2^-8 for bf16 and 2^-11 for fp16.
TOLERANCES = {"fp32": 1e-4, "bf16": 4e-2, "fp16": 5e-3}
# Some gradients, such as that of the keys' bias, are zero but for rounding. So a parameter's
# difference is taken relative to its own gradient, or to this share of the whole if that is more.
SMALLEST_SHARE = 1e-2
SMALLEST_LOSS = 1e-2  # likewise for a loss whose terms cancel, as GRPO's do
ELEMENTWISE = ("adamw", "sgd")  # their updates can't depend on the layout

Stored = Mapping[str, StoredTensor]  # by name
Checksums = list[Mapping[str, float]]  # `Trainer.weight_metrics` after each step


@dataclass
class Reference:
    """The single-process run's steps. Its first usable gradients are saved in `folder`."""

    folder: Path
    steps: list[StepStats] = field(default_factory=list)
    gradient_step: int | None = None
    gradients: Stored = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)  # in the model's order
    choices: Choices = field(default_factory=dict)
    rollouts: list[Samples] = field(default_factory=list)  # of each step, if it draws any
    updated: Stored = field(default_factory=dict)  # the weights after `add_update`
    checksums: Checksums = field(default_factory=list)
    divergence: str | None = None  # why the run failed in one process, if it did

    def add(self, model: Model, stats: StepStats) -> None:
        if self.gradient_step is None and stats.finite and stats.norm:
            self.gradient_step = len(self.steps)
            parts = {s.name: part_of(s, s.grad.mul(stats.unscale)) for s in model.trainable}
            self.gradients = index_by_name(write_parts(parts, self.folder, "gradients"))
            self.norms = {name: part.values.double().norm().item() for name, part in parts.items()}
        self.steps.append(stats)

    def add_update(self, trainer: Trainer) -> None:
        """Take the step from random values, and save its result."""
        if trainer.config.optim.name not in ELEMENTWISE:
            _step_from_random_values(trainer)
            parts = {shard.name: part_of(shard) for shard in trainer.model.trainable}
            self.updated = index_by_name(write_parts(parts, self.folder, "updated"))

    def read(self, stored: Stored, shard: Shard) -> Tensor:
        """`shard`'s part of its tensor in `stored`."""
        part = part_of(shard, torch.empty_like(shard.value))
        read_part(self.folder, shard.name, stored[shard.name], part)
        return part.values


def tolerance_of(trainer: Trainer) -> float:
    if trainer.model.mesh.numerics.layout_invariant:
        return 0.0
    config = trainer.config
    reduces_in = config.ddp.reduce_dtype if config.ddp.name == "local" else "fp32"
    return max(TOLERANCES[config.precision.name], TOLERANCES[reduces_in])


def gradient_errors(model: Model, stats: StepStats, reference: Reference) -> dict[str, float]:
    """For each parameter, the largest relative difference of any rank's part of its gradient."""
    mine = []
    floor = SMALLEST_SHARE * math.hypot(*reference.norms.values())
    for shard in model.trainable:
        expected = reference.read(reference.gradients, shard)
        distance = (shard.grad * stats.unscale - expected).double().norm().item()
        mine.append((shard.name, _relative(distance, max(reference.norms[shard.name], floor))))
    errors = dict.fromkeys(reference.norms, 0.0)
    for name, error in model.mesh.host.all_gather_items(mine):
        errors[name] = max(errors[name], error)
    return errors


def drifted_copies(model: Model) -> list[str]:
    """The tensors of which two copies, on any ranks or stages, aren't equal bit for bit."""
    mine = []
    for shard in model.shards:
        as_bytes = shard.value.cpu().reshape(-1).view(torch.uint8).numpy().data
        mine.append((shard.name, shard.box, zlib.crc32(as_bytes)))
    checksums = defaultdict(set)
    for name, box, checksum in model.mesh.host.all_gather_items(mine):
        checksums[name, box].add(checksum)
    return list(dict.fromkeys(name for (name, _), found in checksums.items() if len(found) > 1))


def judge(
    tolerance: float,
    reference: Reference,
    steps: Sequence[StepStats],
    errors: Mapping[str, float],
    drifted: Sequence[str],
    flips: Flips | None,
    checksums: Checksums,
) -> list[str]:
    """Show the largest differences, and return those that rounding doesn't explain."""
    pairs = list(zip(steps, reference.steps, strict=False))
    largest = {
        "loss": max(
            _relative(abs(a.loss - b.loss), max(abs(b.loss), SMALLEST_LOSS)) for a, b in pairs
        ),
        "gradient norm": max(_relative(abs(a.norm - b.norm), b.norm) for a, b in pairs if b.finite),
        "gradients": max(errors.values(), default=math.inf),
    }
    log.info(
        "Largest relative differences from one process in %d steps (%g allowed):",
        len(pairs),
        tolerance,
    )
    for name, difference in largest.items():
        log.info("  %-14s %.1e", name, difference)
    log.info("  %-14s %s", "copies", "differ" if drifted else "all agree, bit for bit")
    found = [f"the {name}: {value:.1e}" for name, value in largest.items() if value > tolerance]
    if flips is not None:
        log.info("  %-14s %d of %d choices", "routing flips", flips.flipped, flips.tokens)
        if flips.widest > tolerance:
            found.append(f"{flips.router} chose other experts, by a lead of {flips.widest:.1e}")
    if [step.finite for step in steps] != [step.finite for step in reference.steps]:
        found.append("the two skipped different steps")
    if wrong := [name for name, error in errors.items() if error > tolerance]:
        found.append(
            f"the first parameter whose gradient differs is {wrong[0]} ({errors[wrong[0]]:.1e})"
        )
        if len(wrong) > 1:
            found.append(
                f"the last of {len(wrong)}, which the backward pass reaches first, is {wrong[-1]}"
            )
    unequal = (ours != theirs for ours, theirs in zip(checksums, reference.checksums, strict=False))
    if step := next((step for step, differs in enumerate(unequal, 1) if differs), None):
        found.append(f"the weights differ after {step} step{'s' if step > 1 else ''}")
    if drifted:
        found.append(f"the copies of {drifted[0]} have drifted apart ({len(drifted)} in all)")
    return found


def update_problems(trainer: Trainer, reference: Reference) -> Iterator[str]:
    """Take the step from random values on the layout. All ranks must call it."""
    if not reference.updated:
        return
    _step_from_random_values(trainer)
    mine = []
    for shard in trainer.optimizer.shards:
        expected = reference.read(reference.updated, shard)
        error = (shard.value - expected).norm() / expected.norm().clamp(min=1e-30)
        mine.append((error.nan_to_num(torch.inf).item(), shard.name))
    error, name = max(trainer.mesh.host.all_gather_items(mine))
    tolerance, matrices = tolerance_of(trainer), trainer.optimizer.matrices
    if matrices is not None and matrices.dtype == torch.bfloat16:
        tolerance = max(tolerance, TOLERANCES["bf16"])
    log.info("  %-14s %.1e", "update", error)
    if error > tolerance:
        yield (
            f"optim.name={trainer.config.optim.name} updates {name} differently ({error:.1e}); an "
            "optimizer must work element by element, or ask for whole_matrices"
        )


def _relative(difference: float, size: float) -> float:
    if difference == 0:
        return 0.0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


def _step_from_random_values(trainer: Trainer) -> None:
    """The learning rate is 1, so the new weights are mostly the update."""
    with trainer.model.changing_weights():
        for shard in trainer.optimizer.shards:
            for tensor, std in ((shard.value, 0.02), (shard.grad, 1.0)):
                key = key_of(shard.name, str(std))
                Initial(std=std).fill(tensor, shard.box, shard.placement.shape, key)
    trainer.optimizer.step(1.0)
    trainer.model.data_parallel.wait_for_weights()
