"""Checks between keys. Each yields sentences that name the keys and the nearest legal values."""

from collections.abc import Iterator

from runner.config.batches import Progress, batch_sizes
from runner.config.exact import exact_problems
from runner.config.nearest import nearest_divisors, nearest_multiples
from runner.config.optim import BUILT_IN_OPTIMIZERS
from runner.config.phase_rules import timeline_problems
from runner.config.references import reference_problems
from runner.config.schema import Config
from runner.config.timeline import Timeline, has_known_length


def layout_problems(config: Config) -> Iterator[str]:
    parallel, seq_len = config.parallel, config.data.seq_len
    if parallel.dp % parallel.ep:
        yield (
            f"parallel.ep={parallel.ep} must divide parallel.dp={parallel.dp}; try "
            f"{nearest_divisors('parallel.ep', parallel.ep, parallel.dp)}, or "
            f"{nearest_multiples('parallel.dp', parallel.dp, parallel.ep)}"
        )
    shards = config.ddp.shard_size
    if shards and config.ddp.name == "fsdp" and parallel.replicas % shards:
        cp = f" × parallel.cp={parallel.cp}" if parallel.cp > 1 else ""
        yield (
            f"ddp.shard_size={shards} must divide parallel.dp={parallel.dp}{cp}; try "
            f"{nearest_divisors('ddp.shard_size', shards, parallel.replicas)}"
        )
    if parallel.sequence_parallel and seq_len % parallel.tp:
        yield (
            f"parallel.sequence_parallel splits data.seq_len={seq_len} into parallel.tp="
            f"{parallel.tp} equal parts; "
            f"try {nearest_multiples('data.seq_len', seq_len, parallel.tp)}"
        )
    if parallel.cp > 1 and config.model.encoder_decoder:
        yield (
            f"parallel.cp={parallel.cp} needs a decoder-only model: model={config.model.name} has "
            "a bias for each pair of positions, and attends to a second sequence; try parallel.cp=1"
        )
    elif parallel.cp > 1 and seq_len < (least := 2 * parallel.cp * parallel.sequence_unit):
        yield (
            f"parallel.cp={parallel.cp} cuts a sequence into {2 * parallel.cp} chunks, which needs "
            f"{least} tokens, but data.seq_len={seq_len}; try data.seq_len={least}, or "
            f"parallel.cp={max(1, seq_len // (2 * parallel.sequence_unit))}"
        )
    yield from exact_problems(config)


def batch_problems(config: Config) -> Iterator[str]:
    train, dp = config.train, config.parallel.dp
    unit = (train.micro_batch or 1) * dp
    parts = f"parallel.dp={dp}"
    if train.micro_batch:
        parts = f"train.micro_batch={train.micro_batch} × {parts}"
    if train.global_batch % unit:
        fixes = [nearest_multiples("train.global_batch", train.global_batch, unit)]
        if train.global_batch % dp:
            fixes.append(nearest_divisors("parallel.dp", dp, train.global_batch))
        elif train.micro_batch:
            per_rank = train.global_batch // dp
            fixes.append(nearest_divisors("train.micro_batch", train.micro_batch, per_rank))
        yield (
            f"train.global_batch={train.global_batch} doesn't divide by {parts}; "
            f"try {', or '.join(fixes)}"
        )
    elif train.rampup:
        start, increment, _ = train.rampup
        if train.global_batch not in (sizes := batch_sizes(train)):
            yield (
                f"train.rampup: going up from {start} by {increment} never lands on "
                f"train.global_batch={train.global_batch}; try a start and an increment of {unit}"
            )
        elif odd := [size for size in sizes if size % unit]:
            yield (
                f"train.rampup passes through a batch of {odd[0]}, which doesn't divide by "
                f"{parts}; make the start and the increment multiples of {unit}"
            )


def training_problems(config: Config) -> Iterator[str]:
    optim, checkpoint = config.optim, config.checkpoint
    yield from timeline_problems(config)
    if not config.data.split[0]:
        yield "data.split leaves nothing to train on; make its first share more than zero"
    if optim.name not in BUILT_IN_OPTIMIZERS:
        yield from reference_problems("optim.name", optim.name, "adamw, sgd, muon or ")
    if (
        (min_lr := config.schedule.min_lr)
        and min_lr > optim.lr
        and config.schedule.name != "constant"
    ):
        yield f"schedule.min_lr={min_lr} is above optim.lr={optim.lr}; lower it"
    if (scale := config.precision.loss_scale).dynamic and scale.initial < scale.min:
        yield (
            f"precision.loss_scale.initial={scale.initial:g} is below "
            f"precision.loss_scale.min={scale.min:g}; raise it"
        )
    yield from profile_problems(config)
    if checkpoint.load and checkpoint.branch:
        yield "checkpoint.load and checkpoint.branch both say where to start; set only one"


def profile_problems(config: Config) -> Iterator[str]:
    profile, size = config.profile, config.parallel.world_size
    if not profile.enabled:
        return
    if any(rank >= size for rank in profile.ranks or ()):
        yield f"profile.ranks={profile.ranks}, but the layout's ranks are 0 to {size - 1}"
    unseen = profile.wait + profile.warmup
    if has_known_length(config) and unseen >= Timeline(config).last_step(Progress()):
        yield (
            f"the run ends within profile.wait + profile.warmup = {unseen} steps, before anything "
            f"is recorded; try train.steps={unseen + profile.active}"
        )
