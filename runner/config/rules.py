"""Checks between keys. Each yields sentences that name the keys and the nearest legal values.

They go from limits on any command, through the model, its layout and its batches, to training. A
task's `problems` picks those that apply to it, and a model family adds its own.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter

from runner.config.batches import batch_sizes, micro_batch_sizes
from runner.config.exact import exact_problems
from runner.config.family import family_names
from runner.config.keys import spell
from runner.config.model import ModelConfig
from runner.config.moe import group_problems
from runner.config.nearest import nearest_divisors, nearest_multiples
from runner.config.objective import HAS_LOSS
from runner.config.optim import BUILT_IN_OPTIMIZERS
from runner.config.parallel import ParallelConfig
from runner.config.post_training import post_training_problems
from runner.config.references import reference_problems
from runner.config.schema import Config
from runner.config.section import CODE, keys_with
from runner.config.task import Purpose
from runner.config.timeline import LENGTHS, Progress, Timeline, has_known_length, phase_configs

Check = Callable[[Config], Iterable[str]]
# These are far above any real run's sizes, and catch typos.
LIMITS = {
    "model.layers": 2048,
    "model.decoder_layers": 2048,
    "model.hidden": 2**20,
    "model.ffn_hidden": 2**22,
    "model.heads": 2**14,
    "model.kv_heads": 2**14,
    "model.head_size": 2**16,
    "model.vocab_size": 2**24,
    "model.max_positions": 2**26,
    "model.moe.experts": 2**14,
    "data.seq_len": 2**26,
    "train.global_batch": 2**22,
    "parallel.tp": 2**14,
    "parallel.cp": 2**14,
    "parallel.pp": 2**12,
    "parallel.dp": 2**20,
    "parallel.ep": 2**14,
    "launcher.threads": 1024,
    "prepare.workers": 1024,
}


def in_every_phase(config: Config, *checks: Check) -> Iterator[str]:
    """What `checks` find in any phase. A problem is reported once, with its first phase."""
    seen = set()
    for number, phase in enumerate(phase_configs(config)):
        place = f"in the phase at {config.data.phases[number - 1].at:g}, " if number else ""
        for problem in (problem for check in checks for problem in check(phase)):
            if problem not in seen:
                seen.add(problem)
                yield f"data.phases: {place}{problem}" if place else problem


def limit_problems(config: Config) -> Iterator[str]:
    return in_every_phase(config, _above_limits)


def _above_limits(config: Config) -> Iterator[str]:
    for key, limit in LIMITS.items():
        if ((value := attrgetter(key)(config)) or 0) > limit:
            yield f"{key}={value} is above the limit of {limit:,}"


def model_problems(config: Config) -> Iterator[str]:
    model, parallel, seq_len = config.model, config.parallel, config.data.seq_len
    for key in keys_with(CODE, ModelConfig):
        yield from reference_problems(f"model.{key}", getattr(model, key))
    if model.family.provider is None and model.provider is None:
        yield (
            f"model.name={model.name} is not built in; pick model={' or '.join(family_names())}, "
            "or name your own function in model.provider"
        )
    if model.family.built_of_our_parts:
        yield from _head_problems(model, parallel.tp)
        yield from _stage_problems(model, parallel)
        yield from _expert_problems(model, parallel.ep)
    yield from _position_problems(model, seq_len)
    yield from model.family.problems(config)


def _head_problems(model: ModelConfig, tp: int) -> Iterator[str]:
    if model.head_size is None and model.hidden % model.heads:
        yield (
            f"model.hidden={model.hidden} doesn't divide into model.heads={model.heads}; try "
            f"{nearest_multiples('model.hidden', model.hidden, model.heads)}, or "
            f"{nearest_divisors('model.heads', model.heads, model.hidden)}"
        )
    elif model.family.rotary and model.family.provider:
        yield from _rotary_problems(model)
    if model.heads % model.key_heads:
        yield (
            f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}; try "
            f"{nearest_divisors('model.kv_heads', model.key_heads, model.heads)}"
        )
    elif model.heads % tp or (model.key_heads % tp and tp % model.key_heads):
        key, count = ("heads", model.heads) if model.heads % tp else ("kv_heads", model.key_heads)
        yield (
            f"model.{key}={count} doesn't divide by parallel.tp={tp}; try "
            f"{nearest_divisors('parallel.tp', tp, model.key_heads)}"
            + ("" if model.pretrained else f", or {nearest_multiples(f'model.{key}', count, tp)}")
        )


def _rotary_problems(model: ModelConfig) -> Iterator[str]:
    head, rotated = model.head_width, model.rotary_width
    if rotated == head and head % 2:
        yield (
            f"model.hidden={model.hidden} and model.heads={model.heads} give heads of {head} "
            f"features, but RoPE rotates them in pairs; try model.head_size={head + 1}"
        )
    elif rotated % 2 or not rotated:
        yield (
            f"model.rope.fraction={model.rope.fraction:g} is {rotated} of a head's {head} "
            "features, but RoPE rotates them in pairs; change it, or model.head_size"
        )


def _position_problems(model: ModelConfig, seq_len: int) -> Iterator[str]:
    if model.max_positions is not None and seq_len > model.max_positions:
        yield (
            f"data.seq_len={seq_len} is more than the model has positions for "
            f"(model.max_positions={model.max_positions}); try data.seq_len={model.max_positions}"
            + ("" if model.learns_positions else f", or model.max_positions={seq_len}")
        )
    rope = dict(model.rope)
    for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
        is_a_step = rope[low] == rope[high] and low == "beta_slow"  # as in Kimi K2's YaRN
        if rope[low] >= rope[high] and not is_a_step:
            yield f"model.rope.{low}={rope[low]:g} must be below model.rope.{high}={rope[high]:g}"
    if rope["scaling"] == "yarn" and rope["theta"] <= 1:
        yield "model.rope.scaling=yarn needs model.rope.theta above 1"
    if model.window is not None and "S" not in model.window_pattern[: model.layers]:
        yield (
            f"model.window_pattern={model.window_pattern} gives model.window={model.window} to "
            f"none of the {model.layers} layers; try model.window_pattern=S or model.window=null"
        )


def _stage_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    virtual, stages = parallel.virtual_stages, parallel.stages
    interleaved = f" × parallel.virtual_stages={virtual}" if virtual > 1 else ""
    if model.blocks < stages:
        yield (
            f"model.layers={model.layers} is too few for parallel.pp={parallel.pp}{interleaved}: "
            f"each stage needs a layer; try parallel.pp={max(1, model.blocks // virtual)}, or "
            f"model.layers={stages}"
        )


def _expert_problems(model: ModelConfig, ep: int) -> Iterator[str]:
    experts, top_k = model.moe.experts, model.moe.top_k
    if not experts:
        return
    if model.mlp is not None:
        yield f"model.mlp and model.moe.experts={experts} both replace the MLP; set only one"
    if top_k > experts:
        yield (
            f"model.moe.top_k={top_k} is more than model.moe.experts={experts}; "
            f"try model.moe.top_k={experts}"
        )
    yield from group_problems(model.moe)
    dense = model.moe.dense_indices
    if len(dense) >= model.layers or max(dense, default=0) >= model.layers:
        yield (
            f"{spell('model.moe.dense_layers', model.moe.dense_layers)} must name some of the "
            f"{model.layers} layers, counted from 0, and leave one for the experts"
        )
    if experts % ep:
        yield (
            f"model.moe.experts={experts} doesn't divide by parallel.ep={ep}; try "
            f"{nearest_divisors('parallel.ep', ep, experts)}, or "
            f"{nearest_multiples('model.moe.experts', experts, ep)}"
        )


def objective_problems(config: Config) -> Iterator[str]:
    if HAS_LOSS.is_met(config):
        yield from post_training_problems(config)
    if config.model.objective is not None:
        yield from _sample_loss_problems(config)


def _sample_loss_problems(config: Config) -> Iterator[str]:
    model, data, purpose = config.model, config.data, config.purpose
    if model.provider is None:
        yield "model.objective needs your own layers in model.provider: built-in ones read tokens"
    if data.provider is None and (purpose.reads_data or purpose is Purpose.ESTIMATE):
        yield "model.objective needs your own samples in data.provider: data.path gives tokens"
    for_tokens = {
        f"task={config.task}": purpose is Purpose.GENERATE,
        "model.loss": model.loss,
        "model.z_loss": model.z_loss,
        "data.valid": data.valid,
        "eval.choices": config.eval.choices,
        "eval.generate": config.eval.generate,
        "generate.during_training": config.generate.during_training,
    }
    for name in (name for name, is_set in for_tokens.items() if is_set):
        yield f"{name} is for models that predict tokens, and so not for one with model.objective"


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
    if parallel.cp > 1 and seq_len < (least := 2 * parallel.cp * parallel.sequence_unit):
        yield (
            f"parallel.cp={parallel.cp} cuts a sequence into {2 * parallel.cp} chunks, which needs "
            f"{least} tokens, but data.seq_len={seq_len}; try data.seq_len={least}, or "
            f"parallel.cp={max(1, seq_len // (2 * parallel.sequence_unit))}"
        )
    yield from exact_problems(config)


def batch_problems(config: Config) -> Iterator[str]:
    train, dp = config.train, config.parallel.dp
    size, sizes = train.micro_batch or 1, batch_sizes(train)
    if train.global_batch % size:
        yield (
            f"train.global_batch={train.global_batch} doesn't divide by train.micro_batch={size}; "
            f"try {nearest_multiples('train.global_batch', train.global_batch, size)}, or "
            f"{nearest_divisors('train.micro_batch', size, train.global_batch)}"
        )
    elif train.global_batch not in sizes:
        yield (
            f"train.rampup: going up from {sizes.start} by {sizes.step} never lands on "
            f"train.global_batch={train.global_batch}; try a start and an increment of {size}"
        )
    elif odd := [batch for batch in sizes if batch % size]:
        yield (
            f"train.rampup passes through a batch of {odd[0]}, which doesn't divide by "
            f"train.micro_batch={size}; make the start and the increment multiples of {size}"
        )
    elif (most := sizes[0] // size) < dp:
        is_ramping, fixes = len(sizes) > 1, [f"parallel.dp={most}"]
        if dp <= sizes[0]:
            fixes.append(f"train.micro_batch={micro_batch_sizes(train, dp)[-1]}")
        fixes.append(f"{'a start of ' if is_ramping else 'train.global_batch='}{dp * size}")
        batch = "train.rampup's first batch of " if is_ramping else "train.global_batch="
        parts = f"micro-batches of train.micro_batch={size}" if train.micro_batch else "samples"
        yield (
            f"{batch}{sizes[0]} has too few {parts} to give one to each of parallel.dp={dp} "
            f"replicas; try {', or '.join(fixes)}"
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


def timeline_problems(config: Config) -> Iterator[str]:
    data = config.data
    if len(given := [key for key in LENGTHS if attrgetter(key)(config)]) > 1:
        yield f"{given[0]} and {given[1]} both give the length of the run; set only one"
    for earlier, later in pairwise(data.phases):
        if later.at <= earlier.at:
            yield f"data.phases: at={later.at:g} follows at={earlier.at:g}; list them in order"
    for phase in data.phases:
        place = f"data.phases: the phase at {phase.at:g}"
        if data.provider is not None and (phase.weights is not None or phase.seq_len):
            yield f"{place} can change only global_batch, as data.provider makes the samples"
        elif phase.weights is None:
            continue
        elif len(data.paths) < 2:
            yield f"{place} has weights, which need several paths in data.path"
        elif len(phase.weights) != len(data.paths):
            yield (
                f"{place} has {len(phase.weights)} weights and data.path has {len(data.paths)} "
                "paths; give one weight for each path"
            )
        elif not any(phase.weights):
            yield f"{place} needs a weight above zero"


def empty_phases(config: Config) -> Iterator[str]:
    """The phases in which no step would begin. The run's length must be known."""
    timeline = Timeline(config)
    starts = timeline.phase_starts(Progress())
    for number, phase in enumerate(config.data.phases, 1):
        if number not in starts:
            yield (
                f"data.phases: the phase at {phase.at:g} has no step in a run of "
                f"{timeline.last_step(Progress())} steps; begin it earlier, or lengthen the run"
            )


def profile_problems(config: Config) -> Iterator[str]:
    profile, size = config.profile, config.parallel.world_size
    if not profile.enabled:
        return
    if any(rank >= size for rank in profile.ranks or ()):
        layout = (
            "under parallel.dp=auto the smallest layout" if config.has_auto_dp else "the layout"
        )
        yield f"profile.ranks={profile.ranks}, but {layout}'s ranks are 0 to {size - 1}"
    unseen = profile.wait + profile.warmup
    if has_known_length(config) and unseen >= Timeline(config).last_step(Progress()):
        yield (
            f"the run ends within profile.wait + profile.warmup = {unseen} steps, before anything "
            f"is recorded; try train.steps={unseen + profile.active}"
        )
