"""The micro-batch that every layer gets beside its activations.

Each rank builds its own from the same samples, so only activations travel between stages.

    read      `fields`, [batch, sequence, ...], and `positions` and `mask`, which have defaults
    derive    `with_fields` gives sublayers other fields, and `memo` shares work between layers
    report    `add_loss` is trained on, `record` is logged, and `count` reaches `Layer.after_step`

For example, `batch.add_loss(0.01 * penalty[batch.labels != IGNORE].sum())`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from runner.data.sample import IGNORE as IGNORE
from runner.data.sample import Samples
from runner.errors import InputError
from runner.kernels.host import new_handle, to_device
from runner.nn.cache import DecodingCache

T = TypeVar("T")
Record = tuple[str | nn.Module, Tensor]  # a statistic by its name, or counts by their layer


class SequencePart(NamedTuple):
    """The tokens of each sequence that a rank holds under context parallelism."""

    indices: Tensor  # [tokens]: where they are in the whole sequence
    length: int  # of the whole sequence


class Mailbox:
    """The skips of one call of a layer, by the slots of its `Receive`s and `Send`s (`skips.py`)."""

    def __init__(self, received: list[Tensor], sent: dict[int, Tensor]) -> None:
        self.received = received
        self.sent: dict[int, Tensor] | None = sent  # None after the call


class Batch:
    """`fields` are the samples' arrays, stacked: `tokens`, `labels`, `sample_ids` and any others.

    The head gives the loss if there are labels, and logits if not.
    If `fields` are on a GPU, `host_documents` is the host's copy of their `documents`.
    Under context parallelism, the fields hold only the tokens of `part`.
    """

    # With uneven shares of a global batch (`Pipeline.run`): whether this is the last micro-batch of
    # a rank that has one fewer than others, and whether it only repeats that one, to no effect.
    ends_short_share = is_filler = False
    auxiliary_weight = 1.0  # of what layers give to `add_loss`, beside the objective's own
    most_labels: int | None = None  # if the host has counted them, the head skips the other tokens

    # For copying a batch in compiled code, where `vars` and `copy.copy` would break the graph.
    _ATTRIBUTES = (
        *("fields", "shapes", "cache", "part", "losses", "records", "mailbox"),
        *("_identity", "_memos", "_packing"),
    )

    def __init__(
        self,
        fields: Mapping[str, Tensor],
        cache: DecodingCache | None = None,
        key: int = 0,
        host_documents: Tensor | None = None,
    ) -> None:
        self.fields = dict(fields)
        self.shapes = tuple(tensor.shape for tensor in fields.values())
        self.cache = cache
        self.part: SequencePart | None = None
        self.key = key
        self.losses: list[Tensor] | None = []  # auxiliary losses; None after the stage's forward
        self.records: list[Record] = []
        self.mailbox: Mailbox | None = None
        self._memos: dict[str, tuple[tuple[Tensor | None, ...], Any]] = {}
        documents = self.fields.get("documents")
        readable = documents if host_documents is None else host_documents
        self._packing: tuple[Tensor, Tensor] | None = None  # `documents`, and their handle
        if documents is not None and readable is not None and _has_whole_documents(readable):
            ids = None if readable.is_meta else readable.numpy()
            self._packing = documents, new_handle(ids, documents.device)

    @classmethod
    def of(cls, samples: Samples, device: torch.device) -> Self:
        documents = samples.get("documents")
        return cls(
            {name: to_device(array, device) for name, array in samples.items()},
            key=int(samples["sample_ids"][0]),
            host_documents=None if documents is None else torch.from_numpy(documents),
        )

    @property
    def key(self) -> int:
        """Identifies this micro-batch in the run, without a host sync."""
        return int(self._identity.key)

    @key.setter
    def key(self, key: int) -> None:
        self._identity = SimpleNamespace(key=key)  # a graph would specialize on a bare number

    @property
    def tokens(self) -> Tensor:
        """[batch, sequence]"""
        return self.fields["tokens"]

    @property
    def inputs(self) -> Tensor:
        """[batch, sequence, ...]: the `tokens`, or the `inputs` of samples that have none."""
        return self.fields["tokens" if "tokens" in self.fields else "inputs"]

    @property
    def labels(self) -> Tensor | None:
        """[batch, sequence]: the token that should follow each position, or `IGNORE`."""
        return self.fields.get("labels")

    @property
    def positions(self) -> Tensor:
        """[batch or 1, sequence]"""
        if "positions" not in self.fields:
            return torch.arange(self.inputs.size(1), device=self.inputs.device)[None]
        return self.fields["positions"]

    @property
    def mask(self) -> Tensor | None:
        """[batch, 1, queries, keys], true where attention is allowed. None means causal.

        A layer may pass on a mask of floats instead, which is added to the scores.
        For isolated documents the mask is built on demand, and built-in layers never ask for it.
        """
        if "mask" in self.fields or "documents" not in self.fields:
            return self.fields.get("mask")
        ids = self.fields["documents"]
        return self.memo("mask", lambda: (ids[:, None, :, None] == ids[:, None, None]).tril(), ids)

    @property
    def documents_handle(self) -> Tensor | None:
        """A handle of the host's copy of `documents`, if they can replace `mask`."""
        if self._packing is None or "mask" in self.fields:
            return None
        documents, handle = self._packing
        return handle if self.fields.get("documents") is documents else None

    def indices_of(self, x: Tensor) -> Tensor:
        """Where the tokens of `x`, [batch, this cp rank's tokens, ...], are in the sequence."""
        return torch.arange(x.size(1), device=x.device) if self.part is None else self.part.indices

    def memo(self, name: str, compute: Callable[[], T], *sources: Tensor | None) -> T:
        """Cache `compute()`, for later layers that pass the same `sources`.

        Compiled code stores nothing, or its recomputation would run another graph.
        """
        if name in self._memos:
            known, value = self._memos[name]
            if all(a is b for a, b in zip(known, sources, strict=True)):
                return cast(T, value)
        value = compute()
        if not torch.compiler.is_compiling():
            self._memos[name] = sources, value
        return value

    def with_fields(self, **fields: Tensor | None) -> "Batch":
        """A copy with `fields` replaced, or removed if None. It shares this batch's `losses`."""
        batch = object.__new__(type(self))
        for name in self._ATTRIBUTES if torch.compiler.is_compiling() else vars(self):
            setattr(batch, name, getattr(self, name))
        batch.fields = {name: t for name, t in (self.fields | fields).items() if t is not None}
        batch._memos = dict(self._memos)
        return batch

    def with_mailbox(self, mailbox: Mailbox) -> "Batch":
        """A copy for one call of a layer. It shares this batch's memos too."""
        batch = self.with_fields()
        batch.mailbox, batch._memos = mailbox, self._memos
        return batch

    def as_part(self, part: SequencePart, fields: Mapping[str, Tensor]) -> "Batch":
        """A copy whose `fields` hold only a `part` of each sequence."""
        batch, handle = self.with_fields(**fields), self.documents_handle
        batch.part = part
        batch._packing = None if handle is None else (fields["documents"], handle)
        return batch

    def add_loss(self, loss: Tensor) -> None:
        """Add an auxiliary loss. Like the main loss, it is a sum over the valid tokens."""
        if self.losses is not None:  # a recomputation adds nothing
            self.losses.append(loss)

    @contextlib.contextmanager
    def around_compiled(self) -> Iterator[None]:
        """Wraps a compiled layer, so that equal layers and their recomputations share a graph.

        `losses` and `records`, on whose lengths the compiler would specialize, start empty and
        afterwards join the earlier ones.
        """
        losses, records = self.losses, self.records
        self.losses, self.records = added, recorded = list[Tensor](), list[Record]()
        try:
            yield
        finally:
            self.losses, self.records = losses, records
        records += recorded
        for loss in added:
            self.add_loss(loss)

    def record(self, name: str, total: Tensor) -> None:
        """Log `total` per valid token as `name`, which the layer lists in its `statistics`."""
        self.records.append((name, total.detach()))

    def count(self, layer: nn.Module, counts: Tensor) -> None:
        """Add integer `counts`, equal on all tp ranks, to those that `layer.after_step` gets."""
        if counts.is_floating_point():
            raise InputError(
                f"{type(layer).__name__} passes {counts.dtype} to batch.count, which takes "
                "integers, as only their sums are the same on any layout"
            )
        self.records.append((layer, counts))


def _has_whole_documents(ids: Tensor) -> bool:
    """Whether the host can read `ids`, and each id's tokens are consecutive in their sequence."""
    if ids.is_cuda:
        return False
    if ids.is_meta:
        return True
    rows = ids.numpy()
    return bool(np.count_nonzero(np.diff(rows)) == np.count_nonzero(np.diff(np.sort(rows))))
