"""The points of a sweep, and which folder each one has."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.migrations import earlier_defaults
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.section import DEFINING
from runner.config.sharing import public_swept
from runner.config.timeline import LENGTHS
from runner.config.training import AUTOMATIC
from runner.tracking.runs.records import JobRecords, JobSpec
from runner.tracking.runs.states import JobState

MAX_NAME = 120
# These say where and how a point runs, and leave its result alone.
INCIDENTAL = ("run_dir", "launcher.", "wandb.", "from_environment", "from_machine")
# These may change when a run is resumed.
EXTENDING = (*LENGTHS, "train.stop_at")


@dataclass(frozen=True)
class RunPoint:
    """A single run is a point too, with nothing swept."""

    request: Request
    asked: dict[str, Any]  # by dotted key, as it was composed
    swept: dict[str, Any]
    auxiliary: JobRecords | None = None  # the separate records of a job that only tokenizes
    # What its folder's earlier command set, and this one leaves to be inherited.
    left_out: dict[str, Any] = field(default_factory=dict)

    @property
    def records(self) -> JobRecords:
        return self.auxiliary or JobRecords(
            Path(self.request.config.run_dir), self.request.config.task
        )

    def spec(self, before: JobState, **details: Any) -> JobSpec:
        return JobSpec(
            config=keys.values(self.request.config),
            purpose=self.request.config.purpose,
            typed=sorted(self.request.typed),
            in_presets=sorted(self.request.in_presets),
            inherited=sorted(self.request.inherited),
            asked=self.asked,
            swept=self.swept,
            cwd=str(Path.cwd()),
            restarts=before.restarts + before.started,
            **details,
        )

    def changes(self) -> list[str]:
        """The keys whose values differ from those of the folder's last launch."""
        spec = self.records.read(JobSpec)
        differing = _differ(self.asked, spec.asked, INCIDENTAL) if spec else []
        kept = self.request.inherited if self.records.is_training else ()  # as on any resume
        return [key for key in differing if key not in kept]

    def is_longer(self) -> bool:
        """Whether it asks for more training than the folder's last launch did."""
        spec, now = self.records.read(JobSpec), keys.values(self.request.config)
        return not spec or any((now[key] or 0) > (spec.config.get(key) or 0) for key in LENGTHS)

    def note_swept(self) -> None:
        """Update a skipped point's swept values, since the sweep may have gained a key."""
        if (spec := self.records.read(JobSpec)) and spec.swept != self.swept:
            self.records.write(spec.model_copy(update={"swept": self.swept}))


class Folders:
    """Gives each point of a sweep its folder, which is the same whenever it is asked for."""

    def __init__(self, root: Path, task: str) -> None:
        self.root = root
        specs = {
            folder: JobRecords(folder, task).read(JobSpec) for folder in sorted(root.glob("*/"))
        }
        self.known = {folder: spec for folder, spec in specs.items() if spec and spec.asked}

    def find(self, asked: Mapping[str, Any], swept: Mapping[str, Any]) -> Path:
        folder = self.root / folder_name(swept)
        if (spec := self.known.get(folder)) is not None:
            if spec.asked.get("seed") == asked.get("seed"):
                return folder
            folder = self.root / folder_name({**swept, "seed": asked.get("seed")})
        if folder in self.known:
            return folder
        # A point keeps its folder when the sweep gains or loses a key, such as a second seed.
        for other, spec in self.known.items():
            varied = [key for key in (*swept, *spec.swept) if key in asked]
            same = all(asked[key] == spec.asked.get(key) for key in varied)
            if same and not _differ(asked, spec.asked, INCIDENTAL + EXTENDING):
                return other
        return folder


def folder_name(swept: Mapping[str, Any]) -> str:
    """Such as `optim.lr-0.001_seed-2`, which Hydra and a shell both take without quotes."""
    public = public_swept(swept)
    name = "_".join(keys.spell(key, public[key]).replace("=", "-", 1) for key in sorted(public))
    plain = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-.")[:MAX_NAME]
    if plain != name:  # other values could give the same plain name
        return f"{plain}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return name or "point"


def label(swept: Mapping[str, Any]) -> str:
    return " ".join(keys.spell(key, value) for key, value in public_swept(swept).items())


def defining_changes(asked: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `before` that make another run than `asked` does."""
    defining = set(keys.in_scope(*DEFINING))
    return {key: before[key] for key in _differ(asked, before, INCIDENTAL) if key in defining}


def _differ(
    one: Mapping[str, Any], other: Mapping[str, Any], ignored: tuple[str, ...]
) -> list[str]:
    """The keys that differ. One that only one side has is from another version of Lockstep.

    Two values of `one` match anything: `auto`, and a default that has changed since `other` was
    recorded.
    """
    wildcards = dict.fromkeys(AUTOMATIC, "auto")
    wildcards |= {key: _defaults()[key] for key in earlier_defaults(other)}
    asked = {k: v for k, v in one.items() if k not in wildcards or v != wildcards[k]}
    return [k for k in asked if k in other and asked[k] != other[k] and not k.startswith(ignored)]


@functools.cache
def _defaults() -> dict[str, Any]:
    return keys.values(Config())
