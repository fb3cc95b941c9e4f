"""All-reduce between the CPU ranks of one Linux machine, through shared memory.

Tensor parallelism all-reduces many small tensors a step, and gloo's overhead on each is more than
the arithmetic. Integer gradients are twice the size of others, and gloo copies them through
sockets. Here gloo only provides the barrier, which also detects a dead rank.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.spans import span

SLOT_BYTES = 1 << 24  # a larger tensor goes through gloo; only pages that are used take memory
INTEGERS_AT_ONCE = 1 << 19  # which stay in the cache between the copies and the sum
MFD_CLOEXEC = 1


class SharedMemoryAllReduce:
    """Each rank has two slots, used in turn, so that none is overwritten while another reads it."""

    def __init__(self, memory: mmap.mmap, group: dist.ProcessGroup) -> None:
        self.group = group
        self.slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, group.size(), SLOT_BYTES)
        self.turn = 0
        self._pending: tuple[dist.Work, Tensor, Tensor] | None = None

    @classmethod
    def connect(cls, group: dist.ProcessGroup) -> "SharedMemoryAllReduce | None":
        """All ranks of `group` call it. None unless all of them can map the same memory."""

        def everyone(value: object) -> list[object]:
            values: list[object] = [None] * group.size()
            dist.all_gather_object(values, value, group)
            return values

        if len(set(everyone(_machine()))) > 1 or _machine() is None:
            return None
        # The file has no name, so nothing is left behind when ranks are killed.
        with os.fdopen(_create_memory_file(), "wb") as mine:
            mine.truncate(2 * group.size() * SLOT_BYTES)
            try:
                with Path(str(everyone(f"/proc/{os.getpid()}/fd/{mine.fileno()}")[0])).open(
                    "r+b"
                ) as file:
                    memory = mmap.mmap(file.fileno(), 0)
            except OSError:
                memory = None
            return cls(memory, group) if all(everyone(memory is not None)) and memory else None

    def takes(self, tensor: Tensor) -> bool:
        return self._pending is None and tensor.is_cpu and 0 < tensor.nbytes <= SLOT_BYTES

    def start_all_reduce_(self, tensor: Tensor) -> None:
        tensor = tensor.detach()  # as with gloo, autograd doesn't see the sum
        slots = self.slots[self.turn, :, : tensor.nbytes].view(tensor.dtype).view(-1, *tensor.shape)
        slots[self.group.rank()].copy_(tensor)
        self.turn ^= 1
        self._pending = dist.barrier(self.group, async_op=True), slots, tensor

    def wait(self) -> None:
        assert self._pending is not None
        (written, slots, tensor), self._pending = self._pending, None
        written.wait()
        with span("all_reduce", "communication"):
            torch.add(slots[0], slots[1], out=tensor)  # in one order, so all get the same bits
            for slot in slots[2:]:
                tensor += slot

    def sum_integers_(self, integers: Tensor) -> None:
        """All-reduce a contiguous tensor of any size. Each rank adds up a share of each piece."""
        rank, size = self.group.rank(), self.group.size()
        for piece in integers.view(-1).split(INTEGERS_AT_ONCE):
            slots = self.slots[self.turn, :, : piece.nbytes].view(piece.dtype)
            self.turn ^= 1
            slots[rank].copy_(piece)
            dist.barrier(self.group)
            total, *others = slots.tensor_split(size, 1)[rank]
            for other in others:
                total += other
            dist.barrier(self.group)
            piece.copy_(slots[0])


class IntegerAllReduce:
    """Stands in for a `dist.Work`. CPU ranks gain nothing by overlap, so `wait` does the work."""

    def __init__(self, integers: Tensor, shared: SharedMemoryAllReduce) -> None:
        self.integers, self.shared = integers, shared

    @staticmethod
    def takes(tensor: Tensor) -> bool:
        is_large = tensor.numel() >= INTEGERS_AT_ONCE
        return tensor.dtype == torch.int64 and tensor.is_cpu and is_large and tensor.is_contiguous()

    def wait(self) -> None:
        self.shared.sum_integers_(self.integers)


def _create_memory_file() -> int:
    """`memfd_create`, from the C library, as conda's Python is built without the one in `os`.

    A file in /dev/shm won't do: containers limit that to 64 MB, and a write past it is a SIGBUS.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"lockstep", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _machine() -> tuple[str, str] | None:
    """An id that is equal for processes that can see each other in /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return (
            (boot, str(Path("/proc/self/ns/pid").readlink())) if sys.platform == "linux" else None
        )
    except OSError:
        return None
