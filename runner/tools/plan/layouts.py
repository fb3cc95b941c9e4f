"""The ways to put a model on `plan.devices` that the rules of training allow."""

from collections.abc import Iterator, Sequence
from typing import Any

from runner.config import keys
from runner.config.batches import micro_batch_sizes
from runner.config.nearest import divisors
from runner.config.objective import NEXT_TOKEN_LOSS
from runner.config.plan import MOST_DEVICES
from runner.config.request import Request
from runner.config.rules import (
    batch_problems,
    in_every_phase,
    layout_problems,
    model_problems,
    training_problems,
)
from runner.config.schema import Config
from runner.config.timeline import seq_lens

# In this order: a config that breaks a rule at one key can't be fixed by a later one.
GRID_KEYS = ("parallel.tp", "parallel.cp", "parallel.pp", "parallel.dp")
RULED_KEYS = (
    *GRID_KEYS,
    "parallel.ep",
    "parallel.virtual_stages",
    "parallel.split_rank",
    "parallel.sequence_parallel",
    "train.micro_batch",
)
CHOSEN_KEYS = (*RULED_KEYS, "train.recompute", "ddp.name", "optim.zero")
MOST_VIRTUAL_STAGES = 4
MOST_MICRO_BATCH_TOKENS = 1 << 15
FEWEST_CP_TOKENS = 2048  # of a sequence on one rank; fewer leave attention's kernels underused
NEARBY_COUNTS = 64  # how far from `plan.devices` to look for a number that works


def held_keys(request: Request) -> dict[str, Any]:
    """Those of `CHOSEN_KEYS` that the command line sets. The search keeps them fixed."""
    typed = request.typed | {f"{group}.name" for group in request.typed}
    typed -= {"parallel.dp"} if request.config.has_auto_dp else set()
    values = {key: _get(request.config, key) for key in CHOSEN_KEYS if key in typed}
    return {key: value for key, value in values.items() if value is not None}


def on_one_device(config: Config) -> Config:
    """`config` with the default of each chosen key."""
    defaults = Config()
    return keys.replace(config, {key: _get(defaults, key) for key in CHOSEN_KEYS})


def legal_configs(request: Request) -> list[Config]:
    return _search(request)[0]


def plan_problems(request: Request) -> Iterator[str]:
    """What is wrong on any layout or, failing that, why no layout is legal."""
    if not NEXT_TOKEN_LOSS.is_met(request.config):
        yield (
            f"task=plan needs {NEXT_TOKEN_LOSS.text}, as it counts no teacher, reference or "
            "rollouts. Plan with that, and leave room for them (docs/post-training.md)"
        )
    plain = _set(on_one_device(request.config), "profile.enabled", False)  # it names ranks
    yield from training_problems(plain)
    if problems := list(_broken_rules(plain)):
        yield from problems
    elif reason := _search(request, RULED_KEYS)[1]:
        devices = request.config.plan.devices
        ways = range(devices - 1, 0, -1), range(devices + 1, MOST_DEVICES + 1)
        nearest = [str(count) for way in ways if (count := _first_legal(request, way))]
        fix = f". Or try plan.devices={' or '.join(nearest)}" if nearest else ""
        yield f"no layout is legal on plan.devices={devices}. In the simplest, {reason}{fix}"


def overrides(chosen: Config, given: Config) -> list[str]:
    """What to add to the command that made `given`, to get `chosen`."""
    grid = [f"parallel.{axis}" for axis in chosen.parallel.grid]
    changed = [k for k in CHOSEN_KEYS if k in grid or _get(chosen, k) != _get(given, k)]
    spelled = [keys.spell(key, _get(chosen, key)) for key in changed]
    if given.ddp.name == "fsdp":  # a preset may have set the key itself, which outranks the group
        return spelled
    return [item.replace("ddp.name=", "ddp=") for item in spelled]


def _search(request: Request, chosen: Sequence[str] = CHOSEN_KEYS) -> tuple[list[Config], str]:
    """Enumerate the legal configs key by key. If there are none, also returns one reason why."""
    held, configs = held_keys(request), [on_one_device(request.config)]
    for key in chosen:
        tried = [
            _set(config, key, value)
            for config in configs
            for value in ([held[key]] if key in held else _choices(key, config, request.config))
        ]
        configs = [config for config in tried if not any(_problems(config, key))]
        if not configs:
            return [], next(_problems(tried[0], key))
    return configs, ""


def _choices(key: str, config: Config, given: Config) -> Sequence[object]:
    """The values of `key` that make a difference, given the keys before it. Simplest first."""
    parallel = config.parallel
    left = config.plan.devices // parallel.world_size
    match key:
        case "parallel.tp" | "parallel.pp":
            return divisors(left)
        case "parallel.cp" if not config.model.own_code:  # which only a run can check
            most = max(1, max(seq_lens(config)) // FEWEST_CP_TOKENS)
            return [size for size in divisors(left) if size <= most]
        case "parallel.dp":
            return [left]
        case "parallel.ep" if config.model.moe.experts:
            return divisors(parallel.dp)
        case "parallel.virtual_stages" if parallel.pp > 1:
            return range(1, MOST_VIRTUAL_STAGES + 1)
        case "parallel.sequence_parallel" if parallel.tp > 1:
            return [False, True]
        case "train.micro_batch":
            most = max(1, MOST_MICRO_BATCH_TOKENS * parallel.cp // config.data.seq_len)
            return [size for size in micro_batch_sizes(config.train, parallel.dp) if size <= most]
        case "train.recompute":
            return [False, "selective", True]
        case "ddp.name":
            unsharded = "torch" if given.ddp.name == "fsdp" else given.ddp.name
            return [unsharded, "fsdp"] if parallel.replicas > 1 else [unsharded]
        case "optim.zero" if parallel.replicas > 1 and config.ddp.name != "fsdp":
            return [False, True]
    return [_get(config, key)]


def _problems(config: Config, last_chosen: str) -> Iterator[str]:
    parallel, devices = config.parallel, config.plan.devices
    growing = last_chosen in GRID_KEYS[:-1]
    if devices % parallel.world_size or not (growing or parallel.world_size == devices):
        yield (
            f"{parallel.product}, which can't make {devices}; leave those keys out, and the plan "
            "chooses them"
        )
    yield from _broken_rules(config)


def _broken_rules(config: Config) -> Iterator[str]:
    return in_every_phase(config, model_problems, layout_problems, batch_problems)


def _first_legal(request: Request, counts: range) -> int | None:
    for count in counts[:NEARBY_COUNTS]:
        other = Request(_set(request.config, "plan.devices", count), request.typed)
        if _search(other, RULED_KEYS)[0]:
            return count
    return None


def _get(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _set(config: Config, key: str, value: object) -> Config:
    """Unlike `keys.replace` it validates nothing, and so is quick enough for thousands."""
    section, name = key.split(".")
    changed = getattr(config, section).model_copy(update={name: value})
    return config.model_copy(update={section: changed})
