"""What a process on the null GPU asks of CUDA, cuBLAS, cuDNN and NCCL."""

import contextlib
import ctypes
import tempfile
from typing import NamedTuple

LAUNCHES = ("kernel", "matmul", "copy", "nccl")
# By a part of the kernel's mangled name. PyTorch's math kernel shows as batched matmuls.
ATTENTION_KERNELS = {
    "cudnn_attention": "cudnn",
    "pytorch_flash": "flash",
    "fmha_cutlass": "efficient",
}


class Call(NamedTuple):
    kind: str  # one of `LAUNCHES`, or sync, event, plan or group
    name: str
    numbers: dict[str, int]  # such as a matmul's m, n and k

    @classmethod
    def parse(cls, line):
        kind, name, *pairs = line.split()
        return cls(kind, name, {key: int(n) for key, n in (pair.split("=") for pair in pairs)})


class Calls(list):
    def of(self, *kinds):
        return [call for call in self if call.kind in kinds]

    @property
    def launches(self):
        return self.of(*LAUNCHES)

    @property
    def attention_kernels(self):
        names = {call.name for call in self.of("kernel")}
        return {kind for part, kind in ATTENTION_KERNELS.items() if any(part in n for n in names)}


@contextlib.contextmanager
def recording():
    """Gives a list, which on exit has the calls that were made inside, in order."""
    calls, log_to = Calls(), ctypes.CDLL(None).null_gpu_log_to
    with tempfile.NamedTemporaryFile("r") as log:
        log_to(log.name.encode())
        try:
            yield calls
        finally:
            log_to(None)
        calls += map(Call.parse, log)
