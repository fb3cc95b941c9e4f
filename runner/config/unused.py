"""Typed keys that have no effect, which the user should hear about."""

from collections.abc import Iterator, Sequence

from runner.config.request import Request
from runner.config.schema import Config

LEARNING_KEYS = (
    *("optim", "schedule", "clip", "ema", "ddp", "precision.loss_scale"),
    *("train.steps", "train.samples", "train.freeze", "train.recompute", "train.max_skipped"),
)
TRAINING_KEYS = (
    *("train.stop_at", "eval.every", "checkpoint.every", "checkpoint.every_minutes"),
    *("checkpoint.keep", "checkpoint.keep_every", "checkpoint.background", "profile"),
)


def unused_keys(requests: Sequence[Request]) -> list[str]:
    """A warning for each typed key that applies at no point of a run or sweep."""
    at_points = [dict(_unused(request)) for request in requests]
    return [
        f"{key} has no effect: it needs {needs}"
        for key, needs in sorted(at_points[0].items())
        if all(key in point for point in at_points)
    ]


def _unused(request: Request) -> Iterator[tuple[str, str]]:
    for prefixes, applies, needs in _conditions(request.config):
        for key in request.typed:
            if not applies and any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes):
                yield key, needs


def _conditions(c: Config) -> Iterator[tuple[Sequence[str], bool, str]]:
    """Keys, whether they apply under `c`, and what it takes for them to."""
    scale, sgd = c.precision.loss_scale, c.optim.name == "sgd"
    dynamics = [f"precision.loss_scale.{key}" for key in ("window", "hysteresis", "min")]
    yield dynamics, scale.dynamic, "precision.loss_scale.dynamic=true"
    yield ["precision.loss_scale"], c.precision.name == "fp16", "precision=fp16"
    yield ["precision.tf32", "profile.nvtx"], c.device != "cpu", "a GPU"
    yield ["ddp.reduce_dtype"], c.ddp.name == "local", "ddp=local"
    yield ["ddp.keep_gathered"], c.ddp.name == "fsdp", "ddp=fsdp"
    yield ["ddp.bucket_mib", "optim.zero"], c.ddp.name != "fsdp", "ddp=torch or ddp=local"
    yield ["optim.betas", "optim.eps"], not sgd, "optim.name=adamw"
    yield ["optim.momentum"], c.optim.name != "adamw", "optim.name=sgd"
    decay_keys = ["schedule.min_lr", "schedule.horizon_steps"]
    yield decay_keys, c.schedule.name != "constant", "a schedule that decays"
    yield ["schedule.decay_share"], c.schedule.name == "wsd", "schedule.name=wsd"
    yield ["ema.warmup"], c.ema.decay is not None, "ema.decay"
    loads = c.checkpoint.load is not None or c.task not in ("train", "verify")
    yield ["checkpoint.weights"], loads, "checkpoint.load"
    moe_keys = ["model.moe.top_k", "model.moe.balance_weight"]
    moe_keys += ["parallel.ep"] if c.parallel.ep > 1 else []
    yield moe_keys, c.model.moe.experts > 0, "model.moe.experts above 0"
    options = ("ranks", "wait", "warmup", "active", "modules", "shapes", "memory", "nvtx")
    yield [f"profile.{key}" for key in options], c.profile.enabled, "profile.enabled=true"
    yield LEARNING_KEYS, c.task in ("train", "verify", "plan"), "task=train"
    yield TRAINING_KEYS, c.task == "train", "task=train"
    yield ["eval.out", "eval.split"], c.task == "eval", "task=eval"
    for task in ("verify", "prepare", "samples", "export", "serve", "plan"):
        yield [task], c.task == task, f"task={task}"
