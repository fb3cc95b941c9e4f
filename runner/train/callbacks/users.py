"""The `callbacks` key: running users' callbacks so that all ranks stay in agreement."""

import contextlib
import hashlib
import inspect
import zlib
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import Part
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.distributed.spans import span
from runner.errors import InputError
from runner.train.callbacks.saved_state import deserialized, read_record, serialized, state_part
from runner.train.loop import Callback, Run


def callback_classes(config: Config) -> dict[str, Callable[[], object]]:
    """By the names under which their states are saved. A file may move, so it isn't in the name."""
    classes, uses = {}, Counter[str]()
    for reference in config.callbacks:
        found, name = load_reference("callbacks", reference), reference.rpartition(":")[2]
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise InputError(
                f"callbacks={reference}: it is called without arguments ({error}); "
                "read its settings from run.config.vars"
            ) from error
        uses[name] += 1
        classes[name if uses[name] == 1 else f"{name}.{uses[name]}"] = found
    return classes


class UserCallbacks(Callback):
    """All of a user's callbacks as one. Any single rank may log a value or stop the run.

    That costs one small all-gather a step, between the hosts, which never waits for a GPU.
    """

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        self.callbacks: dict[str, Callback] = {}
        for name, create in callback_classes(config).items():
            if not isinstance(callback := create(), Callback):
                raise InputError(f"callbacks: {name} should be a subclass of runner.api.Callback")
            self.callbacks[name] = callback
        self._records: dict[str, bytes | None] = {}
        self._is_first_step = True
        self._failure: InputError | None = None

    def read(self, checkpoint: Checkpoint) -> None:
        """Read the saved states, which `running` then restores."""
        self._records = {
            name: read_record(checkpoint, name, self.config, self.mesh.rank)
            for name in self.callbacks
        }

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        with contextlib.ExitStack() as contexts:
            for name, callback in self.callbacks.items():
                if (record := self._records.pop(name, None)) is not None:
                    callback.load_state_dict(deserialized(name, record, self.mesh))
                contexts.enter_context(callback.running(run))
            yield

    def on_start(self, run: Run) -> None:
        for callback in self.callbacks.values():
            callback.on_start(run)
        self._check_states()
        self._agree(run)

    def before_step(self, run: Run) -> None:
        for callback in self.callbacks.values():
            callback.before_step(run)

    def rank_values(self) -> dict[str, float]:
        return {k: v for c in self.callbacks.values() for k, v in c.rank_values().items()}

    def on_step(self, run: Run) -> None:
        if not self.callbacks:
            return
        with span("callbacks"):
            for name, callback in self.callbacks.items():
                before = dict(run.row)
                callback.on_step(run)
                for metric in (m for m in before if run.row.get(m) is not before[m]):
                    raise InputError(f"callbacks: {name} logs {metric}, which the run has already")
            if self._is_first_step:  # many callbacks have no state until then
                self._is_first_step = False
                self._check_states()
            self._agree(run)

    def parts(self, run: Run) -> dict[str, Part]:
        """What this rank adds to a checkpoint. A state that all ranks share is saved once.

        If a state can't be saved, the run stops, and its weights are saved without that state.
        """
        parts: dict[str, Part] = {}
        for name in self.callbacks:
            try:
                record, digests = self._serialize(name)
            except InputError as error:
                self._failure = error
                run.stop()
                continue
            if self.mesh.rank == 0 or digests[self.mesh.rank] != digests[0]:
                parts |= state_part(name, record, self.mesh.rank)
        return parts

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise InputError(f"{self._failure}. The run has stopped, and was saved without it")

    def _check_states(self) -> None:
        for name in self.callbacks:
            self._serialize(name)

    def _serialize(self, name: str) -> tuple[bytes, list[bytes | InputError]]:
        """This rank's record, and each rank's digest. If any rank fails, all raise."""
        outcome: bytes | InputError
        try:
            record = serialized(name, self.callbacks[name].state_dict())
            outcome = hashlib.sha256(record).digest()
        except InputError as error:
            outcome = error
        outcomes = self.mesh.host.all_gather_object(outcome)
        for failure in (outcome for outcome in outcomes if isinstance(outcome, InputError)):
            raise failure
        return record, outcomes

    def _agree(self, run: Run) -> None:
        """Stop if any rank has. Where ranks log different values, the lowest rank's counts."""
        if not self.callbacks:
            return
        host, names = self.mesh.host, zlib.crc32(ascii(sorted(run.row)).encode())
        stops, all_names = host.all_gather_stacked(torch.tensor([run.is_ending, names])).T
        if stops.any():
            run.stop()
        if (all_names != names).any():
            for row in host.all_gather_object(run.row):
                run.row |= {name: value for name, value in row.items() if name not in run.row}
