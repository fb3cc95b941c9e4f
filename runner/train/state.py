"""`Stateful`: the protocol of everything that a checkpoint saves.

A run is a list of stateful things: the weights, the optimizer, the schedule, the data, callbacks.
Saving (`callbacks/checkpointing.py`) and resuming (`job/build.py`) know nothing of them but these
methods, which every rank calls:

    saving     save(snapshot)            add tensors and values to one `Snapshot`
    resuming   read(checkpoint, model)   read tensors; again, if a damaged checkpoint is passed over
               restore(checkpoint)       take values, and broadcast what was read

A tensor is saved as boxes of its global shape, and read as whichever box a rank now holds, so it
resumes on any layout. Values are JSON, and must be equal on all ranks. For example:

    class Clock(Callback, Stateful):
        seconds = 0.0

        def save(self, snapshot):
            snapshot.values["seconds"] = self.seconds

        def restore(self, checkpoint):  # which may have been saved without this callback
            self.seconds = checkpoint.manifest.state.get("seconds", 0.0)
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import TensorSlice
from runner.config import keys
from runner.config.schema import Config
from runner.config.timeline import Progress
from runner.pipeline.model import Model


@dataclass
class Snapshot:
    """One rank's contribution to the checkpoint at `progress`."""

    progress: Progress
    tensors: dict[str, TensorSlice] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # the manifest's `state`

    @classmethod
    def of(cls, states: Iterable["Stateful"], progress: Progress) -> "Snapshot":
        snapshot = cls(progress)
        for state in states:
            state.save(snapshot)
        return snapshot

    @property
    def counters(self) -> dict[str, float]:
        """The running totals among the values."""
        counters: dict[str, float] = self.values.setdefault("progress", {})
        return counters


class Stateful:
    """Override the methods that apply."""

    def save(self, snapshot: Snapshot) -> None:
        """Add to `snapshot`. Where ranks hold copies of a box, one of them adds it."""

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        """Read the boxes that go with this rank's part of `model`.

        It must not communicate, as damage may stop one rank early.
        """

    def restore(self, checkpoint: Checkpoint) -> None:
        """Finish resuming, once every rank has read all of `checkpoint`."""


def saved_progress(checkpoint: Checkpoint, config: Config) -> Progress:
    """Where `config` continues the run of `checkpoint`."""
    saved = checkpoint.manifest.state["progress"]
    progress = Progress(**{counter.name: saved[counter.name] for counter in fields(Progress)})
    if has_changed(checkpoint, config, "data.phases"):
        return replace(progress, phase=0)  # the saved number means nothing in another list
    return progress


def has_changed(checkpoint: Checkpoint, config: Config, *names: str) -> bool:
    """Whether `config` differs from the saved one in any of these keys."""
    saved, now = checkpoint.manifest.config, keys.values(config)
    return any(saved.get(name) != now[name] for name in names)
