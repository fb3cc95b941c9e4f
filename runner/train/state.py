"""A trainer's whole state, to and from a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.loading import load_weights, weight_parts
from runner.checkpoint.manifest import Manifest
from runner.checkpoint.tensors import TensorSlice
from runner.config import keys
from runner.config.batches import Progress
from runner.config.schema import Config
from runner.config.timeline import LENGTHS, Timeline
from runner.train.lr_schedule import Horizon
from runner.train.skipping import SpikeDetector
from runner.train.trainer import Trainer

log = logging.getLogger(__name__)


def tensors_of(trainer: Trainer) -> dict[str, TensorSlice]:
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
        "has_updated": trainer.has_updated,
        "spikes": asdict(trainer.spikes),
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
    trainer.progress = saved_progress(checkpoint.manifest, trainer.config)
    trainer.skipped_in_a_row = saved["skipped_in_a_row"]
    trainer.has_updated = saved.get("has_updated", True)
    trainer.spikes = SpikeDetector(**saved.get("spikes", {}))
    if unchanged("precision.name", "precision.loss_scale.initial", "precision.loss_scale.dynamic"):
        trainer.scaler = replace(trainer.scaler, **saved["scaler"])
    _restore_schedule(trainer, checkpoint.manifest, unchanged)


def saved_progress(manifest: Manifest, config: Config) -> Progress:
    """The counters with which `config` continues the run of `manifest`."""
    saved = manifest.state["progress"]
    if_older = {"nominal_tokens": saved["samples"] * manifest.config["data.seq_len"]}
    progress = Progress(**(if_older | saved))
    if manifest.config.get("data.phases") != keys.values(config)["data.phases"]:
        progress.phase = 0  # which leaves the phase to the new list's shares
    return progress


def _restore_schedule(trainer: Trainer, saved: Manifest, unchanged: Callable[..., bool]) -> None:
    config, progress = trainer.config, trainer.progress
    old = Horizon(**saved.state["horizon"])
    new = Horizon.of(config, progress, old.seq_len or saved.config["data.seq_len"])
    horizon_changed = config.schedule.horizon_steps and not unchanged("schedule.horizon_steps")
    horizon = replace(
        new,
        warmup=old.warmup if unchanged("schedule.warmup_steps") else new.warmup,
        end=new.end if horizon_changed else old.end,
    )
    trainer.lr_schedule = replace(trainer.lr_schedule, horizon=horizon)
    lrs = saved.state["next_rate"], _next_lr(trainer)
    if lrs[0] != lrs[1] or not unchanged(*LENGTHS):
        log.info("the next step's learning rate was to be %.4g, and is now %.4g", *lrs)
    if horizon.end != new.end and config.schedule.name != "constant":
        moved = replace(trainer.lr_schedule, horizon=replace(horizon, end=new.end))
        log.info(
            "the schedule keeps its saved horizon of %d %s; schedule.horizon_steps=%d would "
            "move it to the end of the run, and make the next learning rate %.4g",
            round(horizon.end * (horizon.seq_len or 1)),
            config.schedule.unit,
            Timeline(config).last_step(progress),
            moved.at(_after_next(trainer)),
        )


def _after_next(trainer: Trainer) -> Progress:
    return Timeline(trainer.config).after(trainer.progress, 1)


def _next_lr(trainer: Trainer) -> float:
    return trainer.lr_schedule.at(_after_next(trainer))
