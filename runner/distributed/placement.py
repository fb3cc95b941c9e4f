"""The placement table: each tensor's global name, and the part of it that this rank holds.

    Placement   as a layer declares it     up.weight is [256, 64]; tp rank 1 has rows 128 to 256
    Shard       as `get_model` stores it   under ZeRO, dp rank 0 owns rows 128 to 192 of those

Initialization, gradient reduction, the norm, the optimizer, the EMA and checkpoints all read the
shards, and none of them knows a model's class.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from runner.distributed.groups import Group
from runner.distributed.initial import Initial, key_of

Box = tuple[range, ...]  # a rectangular slice of a tensor: one range for each dimension


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def overlap(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index that cuts `inner` out of a tensor that holds `outer`."""
    return tuple(
        slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)
    )


@dataclass(frozen=True)
class Placement:
    """How a parameter is sharded and initialized, as its layer declares it."""

    shape: tuple[int, ...]
    box: Box
    initial: Initial | None = None  # None: the layer gave the tensor its values itself
    split_dim: int | None = None  # the dimension that is sharded over tp, if any
    copies: int = 1  # how many consecutive tp ranks hold each shard, as of a key-value head
    grad_needs_tp_reduce: bool = False  # tp ranks hold copies, and each has part of the gradient
    expert: bool = False  # only some data-parallel ranks hold it
    stacked: bool = False  # its first dimension counts experts
    frozen_base: bool = False  # it has no master weights, and checkpoints leave it out
    is_like_a_bias: bool = False  # and so doesn't decay, though it has several dimensions
    hidden: bool = False  # a hidden matrix, or a stack of them: what Muon updates
    # Layers use it only in the compute dtype, so ranks can exchange it in that.
    cast_to_compute_dtype: bool = False

    @property
    def split(self) -> bool:
        return self.split_dim is not None

    def initialize(self, out: Tensor, box: Box, seed: int, name: str, tp: Group) -> None:
        """Fill `out` with `box` of the initial weights of `name`, together with all of `tp`."""
        assert self.initial is not None
        same_rows = tp if self.split_dim else Group()
        self.initial.fill(out, box, self.shape, key_of(seed, name), same_rows)

    @property
    def decays(self) -> bool:
        """Weight decay is for matrices, not for norms and biases."""
        return len(self.shape) - self.stacked > 1 and not self.is_like_a_bias


def parameter(
    *shape: int,
    initial: Initial,
    split: tuple[int, Group] | None = None,
    partial: bool = False,
    ep: Group | None = None,
    cast_to_compute_dtype: bool = False,
    copies: int = 1,
) -> nn.Parameter:
    """A parameter of global `shape`, optionally `split` along a dimension over a group.

    With `copies`, that many consecutive ranks hold each part, and their gradients are summed.
    With `ep`, its first dimension counts experts, which are shared out over that group.
    It takes no memory until `get_model` finds that it belongs to this rank.
    """
    box = list(whole(shape))
    if split is not None:
        dim, group = split
        box[dim] = Group(group.ranks[::copies], group.rank // copies).share(shape[dim])
    if ep is not None:
        box[0] = ep.share(shape[0])
    tensor = nn.Parameter(torch.empty([len(part) for part in box], device="meta"))
    placement = Placement(
        shape,
        tuple(box),
        initial,
        split_dim=None if split is None else split[0] % len(shape),
        copies=copies,
        grad_needs_tp_reduce=partial or copies > 1,
        expert=ep is not None and ep.size > 1,
        stacked=ep is not None,
        cast_to_compute_dtype=cast_to_compute_dtype,
    )
    place(tensor, placement)
    return tensor


def place(tensor: Tensor, placement: Placement) -> None:
    vars(tensor)["placement"] = placement


def placement_of(tensor: Tensor) -> Placement:
    """A tensor without a declared placement is replicated on every rank of its stage."""
    shape = tuple(tensor.shape)
    placement: Placement = vars(tensor).get("placement") or Placement(shape, whole(shape))
    return placement


class LocalStorage(NamedTuple):
    """What a rank owns of a tensor: all that its layer declared, or less under ZeRO and FSDP."""

    value: Tensor  # the master weights, plain and outside autograd
    grad: Tensor | None  # None if it is the tensor's own `.grad`
    box: Box
    replicas: Group  # the data-parallel ranks that own the same box
    accumulator: Tensor | None = None  # what backward adds to, if `grad` is converted from that


class Shard:
    """A row of the table: this rank's part of one parameter or buffer."""

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        storage: LocalStorage,
        tp_replicas: Group,
        *,
        first_stage: bool,
    ) -> None:
        self.name, self.placement = name, placement_of(tensor)
        self.tensor = tensor  # as the module holds it
        self.value, self._grad, self.box, self.replicas, self._accumulator = storage
        self.tp_replicas = tp_replicas  # the tensor-parallel ranks that hold the same box
        # Among the copies on tensor-parallel ranks and other stages.
        self.first_copy = first_stage and tp_replicas.rank == 0
        vars(self.value)["shard"] = weakref.ref(self)

    @property
    def trainable(self) -> bool:
        return self.tensor.requires_grad

    @property
    def grad(self) -> Tensor:
        """The gradient of `value`. That of a parameter which took no part in the step is zero."""
        grad = self.tensor.grad if self._grad is None else self._grad
        assert grad is not None, "this model wasn't built for training"
        return grad

    @property
    def accumulator(self) -> Tensor:
        """What the copies of a parameter must sum: `grad`, or what it is converted from."""
        return self.grad if self._accumulator is None else self._accumulator

    @property
    def counted(self) -> bool:
        """True for just one copy of each element of the model: the one to count and to save."""
        return self.first_copy and self.replicas.rank == 0


def shard_of(value: Tensor) -> Shard | None:
    """The `Shard` whose `value` this is. Those are the tensors that an optimizer is given."""
    reference = vars(value).get("shard")
    return reference and reference()
