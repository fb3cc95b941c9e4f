"""Dropout whose mask is a function of the seed, the sample and the place in the model."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runner.distributed.collectives import own_positions
from runner.distributed.groups import Group
from runner.distributed.initial import key_of
from runner.distributed.mesh import Mesh
from runner.kernels.attention import generator_of
from runner.kernels.host import fake_handle, new_handle
from runner.nn.batch import Batch
from runner.nn.layer import Layer

# Odd constants with well-mixed bits, as signed integers: multiplying by them is meant to overflow.
GOLDEN_64, MIX_64 = -0x61C8864680B583EB, -0x40A7B892E31B1A47
MIX_32 = (0x7FEB352D, -0x7B935975)


class Dropout(Layer):
    """Dropout over [batch, sequence, features] outside a tensor-parallel region.

    A sample gets the same mask on any layout and in any micro-batch, and again when its forward
    pass is recomputed. Use one module for each place, as the module's name keys the mask.
    """

    key: Tensor

    __call__: Callable[..., Tensor]

    def __init__(self, p: float, mesh: Mesh) -> None:
        super().__init__()
        self.p, self.mesh = p, mesh
        self.register_buffer("key", torch.tensor(0), persistent=False)  # set by `get_model`

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self.training or self.p == 0:
            return x
        self.mesh.numerics.require_replicated(x, "api.Dropout")
        return self._drop(x, batch)

    def _drop(self, x: Tensor, batch: Batch) -> Tensor:
        keys = batch.fields["sample_ids"] * GOLDEN_64 + self.key
        threshold = round((self.p - 0.5) * 2**32)
        keep = self.mesh.numerics.fused(_kept)(self._elements(x, batch), keys, threshold)
        return (x * keep.view(x.shape)).mul_(1 / (1 - self.p))

    def _elements(self, x: Tensor, batch: Batch) -> Tensor:
        """Where this rank's elements of a sample are among those of the whole sequence."""
        if batch.part is None:
            count = x[0].numel()
            first = count * self.mesh.tp.rank if self.mesh.sequence_parallel else 0
            return torch.arange(first, first + count, dtype=torch.int32, device=x.device)
        tokens = own_positions(batch.part.indices[None, :, None], self.mesh).int()
        features = torch.arange(x[0, 0].numel(), dtype=torch.int32, device=x.device)
        return (tokens * len(features) + features).flatten()


@contextlib.contextmanager
def fork_rng_per_rank(ranks: Group, device: torch.device) -> Iterator[None]:
    """Give each of `ranks` its own RNG stream inside the context, and a common one after it."""
    generator = generator_of(device)
    seed = generator.initial_seed()
    generator.manual_seed(key_of(seed, ranks.rank))
    yield
    generator.manual_seed(key_of(seed))


@torch.library.custom_op(
    "lockstep::next_seed", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def next_seed(after: Tensor, rank: int) -> Tensor:
    """A handle of a seed for `rank` alone. The generator of `after`'s device moves on as it does
    after `fork_rng_per_rank`. Being an operator, it doesn't break a compiled graph."""
    generator = generator_of(after.device)
    seed = generator.initial_seed()
    generator.manual_seed(key_of(seed))
    return new_handle(key_of(seed, rank), after.device)


@next_seed.register_fake
def _(after: Tensor, rank: int) -> Tensor:
    return fake_handle(after.device)


def _kept(elements: Tensor, keys: Tensor, threshold: int) -> Tensor:
    return _hash(elements, keys) >= threshold


def _hash(elements: Tensor, keys: Tensor) -> Tensor:
    """Uniform int32 values, [keys, elements]."""
    for _ in range(2):
        keys = (keys ^ (keys >> 29)) * MIX_64
    stride, offset = ((keys >> 32) | 1).int(), (keys >> 8).int()
    bits = torch.addcmul(offset[:, None], stride[:, None], elements)
    for constant in MIX_32:
        bits.bitwise_xor_(bits >> 15).mul_(constant)
    return bits
