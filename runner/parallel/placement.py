"""The placement table: each tensor's global name, and the part of it that this rank holds.

Initialisation, gradient reduction, the norm, the optimizer, the EMA and checkpoints all read this
table, and none of them knows a model's class.
"""

import heapq
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from runner.parallel.initial import Initial
from runner.parallel.mesh import Group

Box = tuple[range, ...]  # one range of indices for each dimension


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
    """What a layer says about one of its parameters."""

    shape: tuple[int, ...]
    box: Box
    initial: Initial | None = None  # None: the layer gave the tensor its values itself
    split_dim: int | None = None  # along it the tp ranks hold different parts, not copies
    partial: bool = False  # they hold copies, but each computes only a part of the gradient
    expert: bool = False  # only some data-parallel ranks hold it
    stacked: bool = False  # its first dimension counts experts
    always_gathered: bool = False  # FSDP leaves it whole, so that layers can share it at no cost

    @property
    def split(self) -> bool:
        return self.split_dim is not None

    @property
    def decays(self) -> bool:
        """Weight decay is for matrices, not for norms and biases."""
        return len(self.shape) - self.stacked > 1


def parameter(
    *shape: int,
    initial: Initial,
    split: tuple[int, Group] | None = None,
    partial: bool = False,
    ep: Group | None = None,
    always_gathered: bool = False,
) -> nn.Parameter:
    """A parameter of global `shape`, optionally `split` along a dimension over a group.

    With `ep`, its first dimension counts experts, which are shared out over that group.
    It takes no memory until `get_model` finds that it belongs to this rank.
    """
    box = list(whole(shape))
    if split is not None:
        dim, group = split
        box[dim] = group.share(shape[dim])
    if ep is not None:
        box[0] = ep.share(shape[0])
    tensor = nn.Parameter(torch.empty([len(part) for part in box], device="meta"))
    placement = Placement(
        *(shape, tuple(box), initial),
        split_dim=None if split is None else split[0] % len(shape),
        partial=partial,
        expert=ep is not None and ep.size > 1,
        stacked=ep is not None,
        always_gathered=always_gathered,
    )
    place(tensor, placement)
    return tensor


def place(tensor: Tensor, placement: Placement) -> None:
    vars(tensor)["placement"] = placement


def placement_of(tensor: Tensor) -> Placement:
    """A tensor that declares nothing is held whole by every rank of its stage."""
    shape = tuple(tensor.shape)
    placement: Placement = vars(tensor).get("placement") or Placement(shape, whole(shape))
    return placement


@dataclass(eq=False)
class Shard:
    """A row of the table: this rank's part of one parameter or buffer."""

    name: str
    placement: Placement
    tensor: Tensor  # as the module holds it
    box: Box  # the placement's, or less under FSDP
    replicas: Group  # the data-parallel ranks that hold the same box
    first_copy: bool  # among the copies on tensor-parallel ranks and on other stages
    owner: int | None = None  # under ZeRO, the one replica that updates it
    value: Tensor = field(init=False)  # the same memory as `tensor`, plain and outside autograd

    def __post_init__(self) -> None:
        self.value = local(self.tensor.detach())

    def label_value(self) -> None:
        """Let `shard_of` find this row from `value`, which is all that an optimizer is given."""
        vars(self.value)["shard"] = weakref.ref(self)

    @property
    def trainable(self) -> bool:
        return self.tensor.requires_grad

    @property
    def grad(self) -> Tensor:
        """The gradient of `value`. That of a parameter which took no part in the step is zero."""
        if self.tensor.grad is None:
            self.tensor.grad = torch.zeros_like(self.tensor)
        return local(self.tensor.grad)

    @property
    def updated_here(self) -> bool:
        """Whether this rank holds the optimizer state and the EMA for it."""
        return self.trainable and self.owner in (None, self.replicas.rank)

    @property
    def reads_own_state(self) -> bool:
        """Whether a resume reads its optimizer state and EMA here, or gets them by broadcast."""
        return self.counted or self.owner is not None

    @property
    def counted(self) -> bool:
        """True for exactly one copy of each element of the model: the one to count and to save."""
        return self.first_copy and self.replicas.rank == (self.owner or 0)


def shard_of(value: Tensor) -> Shard:
    shard: Shard = vars(value)["shard"]()
    return shard


def owners_of(sizes: Sequence[int], replicas: int) -> list[int]:
    """ZeRO: from the largest parameter down, the replica with the least so far takes the next."""
    loads, owners = [(0, replica) for replica in range(replicas)], [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners


def local(tensor: Tensor) -> Tensor:
    """The part of an FSDP tensor that is on this rank, or a plain tensor itself."""
    to_local = getattr(tensor, "to_local", None)
    return tensor if to_local is None else to_local()
