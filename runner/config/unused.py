"""Typed keys that have no effect, which the user should hear about."""

from collections.abc import Iterator, Sequence
from itertools import chain

from runner.config.launcher import LauncherConfig
from runner.config.request import Request
from runner.config.schema import Config

# Keys or whole sections, separated by spaces; whether they apply; and what it takes for them to.
Conditions = Iterator[tuple[str, bool, str]]


def unused_keys(requests: Sequence[Request]) -> list[str]:
    """A warning for each typed key that applies at no point of a run or sweep."""
    at_points = [dict(_unused(request)) for request in requests]
    return [
        f"{key} has no effect: it needs {needs}"
        for key, needs in sorted(at_points[0].items())
        if all(key in point for point in at_points)
    ]


def _unused(request: Request) -> Iterator[tuple[str, str]]:
    """A key may come more than once. The later reason is the more basic one."""
    conditions = (
        part(request.config) for part in (_learning, _model, _generating, _running, _tasks)
    )
    for names, applies, needs in chain(*conditions):
        if not applies:
            prefixes = tuple(f"{name}." for name in names.split())
            yield from ((key, needs) for key in request.typed if f"{key}.".startswith(prefixes))


def _each(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


def _learning(c: Config) -> Conditions:
    scale = "precision.loss_scale"
    yield (
        _each(scale, "window hysteresis min"),
        c.precision.loss_scale.dynamic,
        f"{scale}.dynamic=true",
    )
    yield scale, c.precision.name == "fp16", "precision=fp16"
    yield "ddp.reduce_dtype", c.ddp.name == "local", "ddp=local"
    yield "ddp.keep_gathered", c.ddp.name == "fsdp", "ddp=fsdp"
    yield "ddp.bucket_mib optim.zero", c.ddp.name != "fsdp", "ddp=torch or ddp=local"
    yield "optim.betas optim.eps", c.optim.name != "sgd", "optim.name=adamw"
    yield "optim.momentum", c.optim.name != "adamw", "optim.name=sgd"
    yield (
        "schedule.min_lr schedule.horizon_steps",
        c.schedule.name != "constant",
        "a schedule that decays",
    )
    yield "schedule.decay_share", c.schedule.name == "wsd", "schedule.name=wsd"
    yield "ema.warmup", c.ema.decay is not None, "ema.decay"
    yield "data.weights", len(c.data.paths) > 1 or bool(c.data.provider), "several in data.path"


def _model(c: Config) -> Conditions:
    model, own = c.model, c.model.provider is not None
    rotary = model.name not in ("gpt", "t5") or model.attention is not None or own
    yield "model.rope", rotary, "model=llama"
    two_sided = _each("model", "decoder_layers relative spans") + " parallel.split_rank"
    yield two_sided, model.encoder_decoder or own, "model=t5"
    yield "data.isolate_documents", not model.encoder_decoder, "a decoder-only model"
    routing = "model.moe.top_k model.moe.balance_weight" + " parallel.ep" * (c.parallel.ep > 1)
    yield routing, model.moe.experts > 0 or own, "model.moe.experts above 0"
    loads = c.checkpoint.load is not None or c.task not in ("train", "verify")
    yield "checkpoint.weights", loads, "checkpoint.load"


def _generating(c: Config) -> Conditions:
    mode, sampling = c.generate.mode, _each("generate", "temperature top_k top_p stop")
    dialogue = mode in ("knowledge", "response")
    yield "generate.prompt", mode == "prompt", "generate.mode=prompt"
    yield "generate.input", mode == "file" or dialogue, "generate.mode=file, knowledge or response"
    yield "generate.examples", dialogue, "generate.mode=knowledge or response"
    yield "generate.num_examples", mode == "response", "generate.mode=response"
    yield (
        "generate.num_samples",
        mode in ("prompt", "unconditional"),
        "generate.mode=prompt or unconditional",
    )
    yield (
        f"{sampling} generate.logprobs",
        not dialogue,
        "another generate.mode, as dialogue is greedy",
    )
    generates = c.task == "generate" or (c.task == "train" and bool(c.generate.during_training))
    yield f"{sampling} generate.max_tokens", generates, "task=generate or generate.during_training"
    yield (
        "generate.batch_size generate.cache_tokens",
        generates or c.task == "serve",
        "task=generate or serve",
    )
    inputs = "mode prompt input output examples num_examples num_samples logprobs"
    yield _each("generate", inputs), c.task == "generate", "task=generate"
    decodes = c.task in ("generate", "serve")
    yield "parallel.sequence_parallel", not decodes, "whole sequences, not decoding"


def _running(c: Config) -> Conditions:
    yield "precision.tf32 profile.nvtx train.deterministic", c.device != "cpu", "a GPU"
    options = "ranks wait warmup active modules shapes memory nvtx"
    yield _each("profile", options), c.profile.enabled, "profile.enabled=true"
    yield "launcher.gpu_type", bool(c.launcher.gpus_per_node), "launcher.gpus_per_node"
    on_slurm = LauncherConfig.model_fields.keys() - {"name", "threads", "skip_invalid", "dry_run"}
    yield _each("launcher", " ".join(on_slurm)), c.launcher.name == "slurm", "launcher=slurm"


def _tasks(c: Config) -> Conditions:
    learning = "optim schedule clip ema ddp precision.loss_scale model.loss "
    learning += _each("train", "freeze recompute compile max_skipped")
    yield learning, c.task in ("train", "verify", "plan"), "task=train"
    yield (
        "train.steps train.samples",
        c.task in ("train", "verify", "plan", "samples"),
        "task=train",
    )
    training = "train.stop_at eval.every profile.enabled generate.during_training "
    training += _each("checkpoint", "every every_minutes keep keep_every background")
    yield f"{training} wandb.name wandb.tags wandb.wait_s", c.task == "train", "task=train"
    yield (
        "wandb.project wandb.entity wandb.group",
        c.task in ("train", "dashboard"),
        "task=train or dashboard",
    )
    yield "eval.out eval.split", c.task == "eval", "task=eval"
    yield "prepare.out", c.task == "prepare", "task=prepare"
    yield "prepare.workers", c.task == "prepare" or c.launcher.name == "slurm", "task=prepare"
    for task in ("verify", "samples", "export", "serve", "plan"):
        yield task, c.task == task, f"task={task}"
