"""The `callbacks` key: running users' callbacks so that all ranks agree, and saving their states.

A callback's `state_dict()` becomes one `torch.save` record, which the checkpoint holds as a tensor
of bytes: `callbacks/NAME`, and `callbacks/NAME/rank_N` for each rank whose record differs from rank
0's. A record is only ever read with `weights_only`, so a checkpoint can't run code.
"""

import contextlib
import hashlib
import inspect
import io
import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from runner.checkpoint.finding import Checkpoint
from runner.checkpoint.tensors import TensorSlice, read
from runner.config.references import load_reference
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.distributed.spans import span
from runner.errors import InputError
from runner.pipeline.model import Model
from runner.train.loop import Callback, Order, Run
from runner.train.state import Snapshot, Stateful, has_changed

log = logging.getLogger(__name__)

LAYOUT_KEYS = [f"parallel.{axis}" for axis in ("tp", "cp", "pp", "dp", "ep", "virtual_stages")]
# What unpickles NumPy's numbers and arrays of numbers. Arrays of objects stay forbidden.
NUMPY: list[Any] = [
    np.ndarray,
    np.dtype,
    *(example.__reduce__()[0] for example in (np.float64(), np.zeros(0))),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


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


class UserCallbacks(Callback, Stateful):
    """All of a user's callbacks as one. Any single rank may log a value or stop the run.

    That costs one small all-gather a step, between the hosts, which never waits for a GPU.
    """

    order = Order.USER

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

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        self._stop = run.stop
        with contextlib.ExitStack() as contexts:
            for callback in self.callbacks.values():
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

    def save(self, snapshot: Snapshot) -> None:
        """If a state can't be saved, the run stops, and the rest is saved without that state."""
        for name in self.callbacks:
            try:
                record, digests = self._record_and_digests(name)
            except InputError as error:
                self._failure = error
                self._stop()
                continue
            if self.mesh.rank == 0 or digests[self.mesh.rank] != digests[0]:
                values = torch.frombuffer(bytearray(record), dtype=torch.uint8)
                snapshot.tensors[_key(name, self.mesh.rank)] = _whole(values)

    def read(self, checkpoint: Checkpoint, model: Model) -> None:
        self._records = {
            name: _read_record(checkpoint, name, self.config, self.mesh.rank)
            for name in self.callbacks
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, callback in self.callbacks.items():
            if (record := self._records.pop(name)) is None:
                continue
            try:
                state = _load(record, self.mesh.device)
            except Exception as error:
                raise InputError(
                    f"the saved state of the callback {name} holds more than tensors and plain "
                    "values"
                ) from error
            callback.load_state_dict(state)

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise InputError(f"{self._failure}. The run has stopped, and was saved without it")

    def _check_states(self) -> None:
        for name in self.callbacks:
            self._record_and_digests(name)

    def _record_and_digests(self, name: str) -> tuple[bytes, list[bytes | InputError]]:
        """This rank's record, and each rank's digest. If any rank fails, all raise."""
        outcome: bytes | InputError
        try:
            record = _record_of(name, self.callbacks[name].state_dict())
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


def _record_of(name: str, state: object) -> bytes:
    """The record of `state`, which is checked by loading it."""
    try:
        _load(record := _dump(state), torch.device("cpu"))
    except Exception as error:  # pickling runs the user's own code
        forbidden = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = f"it holds a {forbidden[1]}" if forbidden else str(error).partition("\n")[0]
        raise InputError(
            f"callbacks: the state_dict of {name} can't be saved ({cause}). It may hold tensors, "
            "NumPy arrays, numbers, strings and None, in dicts, lists, tuples and sets"
        ) from error
    return record


def _read_record(checkpoint: Checkpoint, name: str, config: Config, rank: int) -> bytes | None:
    """This rank's saved record. Only a rank whose state differed from rank 0's has its own."""
    stored, key = checkpoint.manifest.tensors, _key(name, 0)
    if key not in stored:
        log.info("%s has no state for the callback %s, which starts anew", checkpoint.folder, name)
        return None
    if not has_changed(checkpoint, config, *LAYOUT_KEYS):
        key = _key(name, rank) if _key(name, rank) in stored else key
    elif any(other.startswith(f"{key}/") for other in stored):
        log.warning(
            "the callback %s had different states on the ranks of another layout; "
            "every rank resumes with rank 0's",
            name,
        )
    values = torch.empty(stored[key].shape, dtype=torch.uint8)
    read(checkpoint, key, _whole(values))
    return values.numpy().tobytes()


def _key(name: str, rank: int) -> str:
    return f"callbacks/{name}/rank_{rank}" if rank else f"callbacks/{name}"


def _whole(values: torch.Tensor) -> TensorSlice:
    return TensorSlice(values, (range(len(values)),), (len(values),))


def _dump(state: object) -> bytes:
    """It says which tensors were on a GPU but not on which, so equal states give equal bytes."""
    leaves, structure = tree_flatten(state)
    on_gpu = [isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves]
    leaves = [leaf.cpu() if moves else leaf for leaf, moves in zip(leaves, on_gpu, strict=True)]
    torch.save({"state": tree_unflatten(leaves, structure), "on_gpu": on_gpu}, file := io.BytesIO())
    return file.getvalue()


def _load(record: bytes, device: torch.device) -> Any:
    """Tensors that were on a GPU go to `device`."""
    with torch.serialization.safe_globals(NUMPY):
        saved = torch.load(io.BytesIO(record), map_location="cpu", weights_only=True)
    leaves, structure = tree_flatten(saved["state"])
    pairs = zip(leaves, saved["on_gpu"], strict=True)
    return tree_unflatten([leaf.to(device) if moves else leaf for leaf, moves in pairs], structure)
