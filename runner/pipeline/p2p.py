"""Moving activations and their gradients between the ranks of a pipeline."""

from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.mesh import Mesh, network_errors, wait
from runner.distributed.spans import span

DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.bool,
)
HEADER_LENGTH = 128

Shapes = list[tuple[torch.dtype, list[int]]]


class P2P:
    """Sends and receives tuples of tensors, in batches that `flush` posts.

    A header of shapes precedes the first message of each `kind`, and later ones must match it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._sent: dict[Hashable, Shapes] = {}
        self._received: dict[Hashable, Shapes] = {}
        self._queued: list[dist.P2POp] = []
        self._headers: list[tuple[dist.Work, Tensor]] = []
        # Ranks that share GPUs use gloo, which sends and receives only CPU tensors.
        self._wire = mesh.device if mesh.pp.nccl else torch.device("cpu")

    def send(self, tensors: Sequence[Tensor], pp_rank: int, kind: Hashable) -> None:
        peer = self.mesh.pp.ranks[pp_rank]
        shapes = [(tensor.dtype, list(tensor.shape)) for tensor in tensors]
        if kind not in self._sent:
            self._sent[kind] = shapes
            header = _encode(shapes)
            with network_errors():
                work = dist.isend(header, peer, self.mesh.host.process_group)
            assert work is not None
            self._headers.append((work, header))
        if shapes != self._sent[kind]:
            raise ValueError(
                f"a stage's output changed from {self._sent[kind]} to {shapes} for a batch of the "
                "same shape; what passes between layers may depend only on the batch's shape"
            )
        self._queue(dist.isend, [t.detach().to(self._wire).contiguous() for t in tensors], peer)

    def receive(self, pp_rank: int, kind: Hashable) -> tuple[Tensor, ...]:
        """Buffers that are filled by the next `flush`. Under gloo they are on the host."""
        peer = self.mesh.pp.ranks[pp_rank]
        if kind not in self._received:
            header = torch.empty(HEADER_LENGTH, dtype=torch.int64)
            with network_errors():
                dist.recv(header, peer, self.mesh.host.process_group)
            self._received[kind] = _decode(header)
        device = self._wire
        buffers = [torch.empty(s, dtype=dtype, device=device) for dtype, s in self._received[kind]]
        self._queue(dist.irecv, buffers, peer)
        return tuple(buffers)

    def flush(self) -> "Transfer":
        """Post all that was queued, as one batch."""
        operations, self._queued = self._queued, []
        headers, self._headers = self._headers, []
        with span("send_recv", "communication"), network_errors():
            works = dist.batch_isend_irecv(operations) if operations else []
        return Transfer(operations, works, [work for work, _ in headers])

    def _queue(self, operation: object, tensors: list[Tensor], peer: int) -> None:
        group = self.mesh.pp.process_group
        self._queued += [dist.P2POp(operation, t, peer, group) for t in tensors]  # type: ignore[arg-type]


class Transfer:
    """A batch of sends and receives under way. It keeps their tensors alive."""

    def __init__(
        self, operations: list[dist.P2POp], works: list[dist.Work], headers: list[dist.Work]
    ) -> None:
        self._operations = operations
        self._receiving, self._sending = works, headers
        if len(works) == len(operations):  # gloo returns one Work per op, NCCL one per batch
            pairs = list(zip(operations, works, strict=True))
            self._receiving = [work for operation, work in pairs if operation.op is dist.irecv]
            self._sending += [work for operation, work in pairs if operation.op is dist.isend]

    def wait_for_receives(self) -> None:
        works, self._receiving = self._receiving, []  # gloo hangs on a second wait
        wait(works)

    def finish(self) -> None:
        self.wait_for_receives()
        works, self._sending = self._sending, []
        wait(works)
        self._operations = []


def _encode(shapes: Shapes) -> Tensor:
    numbers = [len(shapes)]
    for dtype, shape in shapes:
        numbers += [DTYPES.index(dtype), len(shape), *shape]
    if len(numbers) > HEADER_LENGTH:
        raise ValueError(f"a layer passes on {len(shapes)} tensors, which is too many to describe")
    return torch.tensor(numbers + [0] * (HEADER_LENGTH - len(numbers)))


def _decode(header: Tensor) -> Shapes:
    numbers = iter(header.tolist())
    return [
        (DTYPES[next(numbers)], [next(numbers) for _ in range(next(numbers))])
        for _ in range(next(numbers))
    ]
