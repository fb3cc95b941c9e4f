"""A trainer's whole state, to and from a checkpoint."""

import logging
from dataclasses import asdict, replace
from typing import Any

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import load_weights, weight_parts
from runner.checkpoint.tensors import Part
from runner.config import batches, keys
from runner.config.batches import Progress
from runner.training.lr_schedule import Horizon
from runner.training.trainer import Trainer

log = logging.getLogger(__name__)


def tensors_of(trainer: Trainer) -> dict[str, Part]:
    averages = trainer.ema.parts() if trainer.ema else {}
    return weight_parts(trainer.model.shards) | trainer.optimizer.parts() | averages


def scalars_of(trainer: Trainer) -> dict[str, Any]:
    scaler = trainer.scaler
    return {
        "progress": asdict(trainer.progress),
        "horizon": asdict(trainer.lr_schedule.horizon),
        "next_rate": _next_lr(trainer),
        "scaler": {
            "scale": scaler.scale,
            "clean_steps": scaler.clean_steps,
            "overflows": scaler.overflows,
        },
        "skipped_in_a_row": trainer.skipped_in_a_row,
        "ema_updates": trainer.ema.updates if trainer.ema else 0,
    }


def read_tensors(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Read this rank's share of the tensors from disk. `restore` must follow."""
    load_weights(checkpoint, trainer.model.shards)
    trainer.optimizer.load(checkpoint)
    if trainer.ema is not None:
        trainer.ema.load(checkpoint)


def restore(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Resume from `checkpoint`. A saved value is replaced only if its config key has changed."""
    saved, now = checkpoint.manifest.state, keys.values(trainer.config)

    def unchanged(*names: str) -> bool:
        return all(checkpoint.manifest.config.get(name) == now[name] for name in names)

    trainer.model.broadcast_weights()
    trainer.optimizer.broadcast_state()
    if trainer.ema is not None:
        trainer.ema.broadcast_state()
    trainer.progress = Progress(**saved["progress"])
    trainer.skipped_in_a_row = saved["skipped_in_a_row"]
    if unchanged("precision.name", "precision.loss_scale.initial", "precision.loss_scale.dynamic"):
        trainer.scaler = replace(trainer.scaler, **saved["scaler"])

    old, new = Horizon(**saved["horizon"]), Horizon.of(trainer.config, trainer.progress)
    horizon_changed = now["schedule.horizon_steps"] and not unchanged("schedule.horizon_steps")
    horizon = Horizon(
        warmup=old.warmup if unchanged("schedule.warmup_steps") else new.warmup,
        end=new.end if horizon_changed else old.end,
    )
    trainer.lr_schedule = replace(trainer.lr_schedule, horizon=horizon)
    lrs = saved["next_rate"], _next_lr(trainer)
    if lrs[0] != lrs[1] or not unchanged("train.steps", "train.samples"):
        log.info("the next step's learning rate was to be %.4g, and is now %.4g", *lrs)
    if horizon.end != new.end and trainer.config.schedule.name != "constant":
        last = batches.last_step(
            trainer.config.train, trainer.progress.step, trainer.progress.samples
        )
        lr = replace(trainer.lr_schedule, horizon=replace(horizon, end=new.end))(
            _after_next(trainer)
        )
        log.info(
            "the schedule keeps its saved horizon of %d samples; schedule.horizon_steps=%d would "
            "move it to the end of the run, and make the next learning rate %.4g",
            horizon.end,
            last,
            lr,
        )


def _after_next(trainer: Trainer) -> int:
    return batches.samples_after(trainer.config.train, 1, trainer.progress.samples)


def _next_lr(trainer: Trainer) -> float:
    return trainer.lr_schedule(_after_next(trainer))
