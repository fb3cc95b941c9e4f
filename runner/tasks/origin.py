"""Where a task's weights come from, and what they bring with them."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from runner.checkpoint.finding import Checkpoint, has_checkpoints, peek
from runner.config import keys
from runner.config.errors import InputError
from runner.config.references import is_reference
from runner.config.request import DEFAULT_STEPS, Request
from runner.config.schema import Config


@dataclass(frozen=True)
class Origin:
    """A checkpoint to start from, and the key that named it."""

    key: str
    path: str

    @property
    def whole_state(self) -> bool:
        return self.key != "checkpoint.load"

    def peek(self) -> Checkpoint:
        return peek(self.key, self.path)


def origin_of(config: Config) -> Origin | None:
    """In training, a checkpoint in `run_dir` wins. Other tasks fall back on `run_dir`."""
    own = Origin("run_dir", config.run_dir) if has_checkpoints(config.run_dir) else None
    if own and config.task == "train":
        return own
    if config.checkpoint.load is not None:
        return Origin("checkpoint.load", config.checkpoint.load)
    if config.checkpoint.branch is not None:
        return Origin("checkpoint.branch", config.checkpoint.branch)
    return (
        None
        if config.task in ("verify", "prepare", "plan", "status", "report", "dashboard")
        else own
    )


def inherit(request: Request) -> tuple[Request, list[str]]:
    """Take over the keys that the weights decide. Also returns the typed keys that conflict."""
    config = request.config
    if (origin := origin_of(config)) is None:
        return request, []
    checkpoint = origin.peek()
    saved, now = checkpoint.manifest.config, keys.values(config)
    started_elsewhere = (
        config.checkpoint.load or config.checkpoint.branch or config.model.pretrained
    )
    # A plain resume repeats its whole command, so there a preset that differs is a mistake too.
    plain_resume = origin.key == "run_dir" and config.task == "train" and not started_elsewhere
    fixed = [*config.model.architecture(), "data.tokenizer"]
    changes, conflicts = {}, []
    for key in (key for key in fixed if saved.get(key, now[key]) != now[key]):
        typed = key in request.typed or (key == "model.name" and "model" in request.typed)
        if key == "data.tokenizer":
            if not typed and not plain_resume:  # otherwise the two are compared by content
                changes[key] = saved[key]
        elif is_reference(saved[key]):
            if not _same_name(saved[key], now[key]):
                conflicts.append(
                    f"{checkpoint.folder} was made with {keys.spell(key, saved[key])}, and code is "
                    "never run on a checkpoint's word; if you trust it, set that key yourself"
                )
        elif now[key] is not None and (typed or plain_resume):
            conflicts.append(
                f"{keys.spell(key, now[key])}, but {checkpoint.folder} has "
                f"{keys.spell(key, saved[key])}; "
                + ("use that, or a new run_dir" if origin.key == "run_dir" else "leave the key out")
            )
        else:
            changes[key] = saved[key]
    changes |= _defaults(request, origin, saved)
    conflicts += _state_problems(config, origin, checkpoint)
    try:
        return request.replace(changes), conflicts
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise InputError(f"{checkpoint.folder} has an invalid {key}: {detail['msg']}") from error


def _defaults(request: Request, origin: Origin, saved: dict[str, Any]) -> dict[str, Any]:
    """Saved keys that stand unless they are typed."""
    config = request.config
    now, default = keys.values(config), keys.values(Config())
    data = [
        key
        for key in now
        if key.startswith("data.") and key not in ("data.tokenizer", "data.cache_dir")
    ]
    if "data.path" in request.typed:  # other data, to which the saved blend and split don't apply
        data = ["data.seq_len"]
    chosen: list[str] = []
    if config.task == "samples":
        chosen = [*data, "seed", "train.global_batch", "train.rampup"]
    elif config.task != "train" and config.task != "verify":
        chosen = [*data, "train.global_batch"]
    elif config.checkpoint.branch is not None:  # a branch is the same run, but for what is asked
        sections = (
            "optim.",
            "schedule.",
            "clip.",
            "ema.",
            "precision.",
            "eval.",
            "train.",
            "model.",
        )
        same_run = [*data, "seed", *(key for key in now if key.startswith(sections))]
        own = (
            "train.stop_at",
            "train.micro_batch",
            "optim.zero",
            "model.pretrained",
            *config.model.architecture(),
        )
        chosen = [key for key in same_run if key not in own and now[key] == default[key]]
        chosen = [key for key in chosen if key not in ("train.steps", "train.samples")]
        if (
            config.train.steps == DEFAULT_STEPS
            and not {"train.steps", "train.samples"} & request.typed
        ):
            chosen += ["train.steps", "train.samples"]
    elif config.data.seq_len > (saved.get("model.max_positions") or config.data.seq_len):
        chosen = ["data.seq_len"]
    typed = request.typed | {f"{group}.name" for group in request.typed}
    defaults = {
        key: saved[key]
        for key in chosen
        if key in saved
        and key not in typed
        and not request.was_typed(key)
        and not is_reference(saved[key])
    }
    if "train.global_batch" in defaults and config.task not in ("train", "verify", "samples"):
        unit = config.parallel.dp * (config.train.micro_batch or 1)
        if not isinstance(batch := defaults["train.global_batch"], int) or batch % unit:
            defaults["train.global_batch"] = -(-config.train.global_batch // unit) * unit
    return defaults


def _state_problems(config: Config, origin: Origin, checkpoint: Checkpoint) -> list[str]:
    manifest, problems = checkpoint.manifest, []
    if origin.whole_state and config.task in ("train", "verify"):
        if manifest.release:
            problems.append(
                f"{checkpoint.folder} holds weights alone; "
                "start from it with checkpoint.load and a new run_dir"
            )
    elif config.checkpoint.weights == "ema" and not any(
        key.startswith("ema/") for key in manifest.tensors
    ):
        problems.append(
            f"checkpoint.weights=ema, but {checkpoint.folder} has no EMA; "
            "use checkpoint.weights=model"
        )
    return problems


def _same_name(saved: str, now: object) -> bool:
    """A user's file may have moved, as it does when a job's code is frozen."""
    return isinstance(now, str) and saved.rpartition(":")[2] == now.rpartition(":")[2]
