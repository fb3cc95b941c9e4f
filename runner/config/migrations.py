"""Upgrading what an earlier release stored, when it is read.

Checkpoints, exports, job records and `config.yaml` hold a config by dotted key. `upgraded` turns
such values into today's. A change to the schema takes one entry here:

    a new key, whose default changes results   `ADDED`: stored runs keep what they did without it
    a new default for an old key               `EARLIER_DEFAULTS`
    a deleted key                              `RETIRED`: stored runs lose it, and it can't be set

For example, a checkpoint of 0.1.0 has no `data.bos`, and so resumes with `data.bos=false`.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.optim import BUILT_IN_OPTIMIZERS
from runner.config.schema import Config
from runner.config.section import ARCHITECTURE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retired:
    """A deleted key. The code that can tell whether a resume is affected asks `had_old_value`."""

    kept: object  # the value whose behaviour every run now has
    now: str  # that behaviour, which completes "KEY is no longer a key: ..."


# The value of each key in a run that was stored before the key existed.
ADDED: dict[str, Any] = {
    "data.bos": False,
    "data.reset_positions": False,
    "data.split_by_name": False,
    "objective.name": "lm",
    "schedule.unit": "samples",
}
# The defaults that releases up to 0.2.0 recorded, where today's differ.
EARLIER_DEFAULTS = {
    "train.compile": False,
    "checkpoint.every_minutes": None,
    "generate.max_tokens": 64,
    "generate.temperature": 1.0,
    "generate.top_k": 0,
    "generate.top_p": 1.0,
    "serve.max_tokens": 1024,
}
RETIRED: dict[str, Retired] = {
    "data.preprocessing_version": Retired(
        kept=2, now="all runs read files by the same rules, and data.format=text reads any as text"
    ),
    "optim.honor_settings": Retired(
        kept=True,
        now="a stock optimizer always gets optim.betas, optim.eps and optim.momentum, and your "
        "own always keeps its groups' learning rates",
    ),
}


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved values with those that their release implied, and without retired keys."""
    implied = architecture_in(saved)
    # Up to 0.2.0 nothing says whether the user chose these, so they are chosen anew.
    implied["from_machine"] = ["device", *earlier_defaults(saved)]
    if _is_of_0_1_0(saved):
        implied |= {"data.packing": "stream", "data.long_records": "truncate", "data.phases": []}
    return {
        key: value for key, value in {**implied, **ADDED, **saved}.items() if key not in RETIRED
    }


def architecture_in(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved keys of the architecture. One that is newer than they are has its default."""
    defaults = keys.values(Config())
    return {name: saved.get(name, defaults[name]) for name in keys.in_scope(ARCHITECTURE)}


def upgraded_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """A manifest's JSON. Format 1 lists each tensor on its own, and checksums each whole file."""
    if content["format_version"] != 1:
        return content
    groups = [{"names": [name], **stored} for name, stored in content.get("tensors", {}).items()]
    return content | {"format_version": 2, "tensor_groups": groups}


def upgraded_state(state: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The `state` of a checkpoint's manifest, with the values that its release didn't save."""
    if "progress" not in state:  # weights alone
        return state
    paths, progress = config["data.path"], state["progress"]
    is_blend = isinstance(paths, list) and len(paths) > 1
    implied = {
        # Such a run sampled as if its weights had never changed.
        "blend": [{"start": 0, "weights": config["data.weights"] if is_blend else [1.0]}],
        "has_updated": True,
        "spikes": {"losses": [], "norms": [], "in_a_row": 0},
        "valid_data": {},
    }
    tokens = progress["samples"] * config["data.seq_len"]
    progress = {"nominal_tokens": tokens, "phase": 0, "flops": 0.0} | progress
    return implied | state | {"progress": progress, "horizon": {"seq_len": None} | state["horizon"]}


def ignored_optimizer_settings(saved: Mapping[str, Any], config: Config) -> Iterator[str]:
    """Warn if a run's optimizer gets settings that it has ignored so far, or yield why it can't."""
    name = config.optim.name
    if name in BUILT_IN_OPTIMIZERS or not had_old_value("optim.honor_settings", saved):
        return
    if not name.startswith("torch.optim"):
        log.warning(
            "if optim.name=%s gives its groups learning rates of their own, this run has ignored "
            "them so far, and uses them from here on; remove them to go on as before",
            name,
        )
    elif config.optim.momentum:
        yield (
            f"optim.name={name} has trained without optim.momentum, which it ignored, so it has "
            "no state for it; set optim.momentum=0"
        )
    else:
        log.warning(
            "optim.name=%s has trained with its own defaults so far, and from here on gets "
            "optim.betas and optim.eps if it has them; set them to those to go on as before",
            name,
        )


def earlier_tokens_advice(saved: Mapping[str, Any]) -> str:
    """What to add to an error about the data of a run that tokenized it by the rules of 0.1.0."""
    if not had_old_value("data.preprocessing_version", saved):
        return ""
    return (
        ". This run read its files by the rules of Lockstep 0.1.0, which may give other tokens "
        "than today's. To continue on the same tokens, write each path to a prefix with the "
        "release that saved the run (task=prepare prepare.out=PREFIX checkpoint.load=RUN, and the "
        "run's data.* keys), and resume with data.path=PREFIX"
    )


def unrecorded_expressions(asked: Mapping[str, Any]) -> dict[str, str]:
    """`from_environment` for a job record that lacks it, from the values as they were written.

    If one of them reads the environment, any other interpolation may refer to it.
    """
    if "oc.env" not in str(asked):
        return {}
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in asked.items()
        if "${" in str(value) and value != Config().run_dir
    }


def unrecorded_wandb_mode(folder: Path) -> str | None:
    """The mode of a run whose `wandb/` folder has no record of it, from wandb's own folders."""
    names = (path.name for path in folder.glob("*run-[0-9]*"))  # [offline-]run-DATE_TIME-ID
    last = max(names, key=lambda name: name.split("run-", 1)[1], default="")
    return ("offline" if last.startswith("offline") else "auto") if last else None


def had_old_value(key: str, saved: Mapping[str, Any]) -> bool:
    """Whether a run had the behaviour that went with the retired `key`. `saved` is as stored."""
    return bool(saved[key] != RETIRED[key].kept) if key in saved else _is_of_0_1_0(saved)


def earlier_defaults(saved: Mapping[str, Any]) -> list[str]:
    """The keys that a release recorded with a default that has changed since."""
    if "from_machine" in saved:
        return []
    return [key for key, default in EARLIER_DEFAULTS.items() if saved.get(key) == default]


def _is_of_0_1_0(saved: Mapping[str, Any]) -> bool:
    return "data.packing" not in saved
