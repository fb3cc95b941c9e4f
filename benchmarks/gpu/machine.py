"""The machine and the code that results belong to."""

import hashlib
import os
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

import runner

ROOT = Path(__file__).parents[2]
SOURCE = ("runner/**/*.py", "models/**/*.py", "conf/**/*.yaml", "benchmarks/gpu/*.py")
PACKAGES = ("torch", "triton", "transformers")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def gpus() -> list[Any]:
    return [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]


def has_kernels() -> bool:
    """Whether the GPU is real. An emulated one has no CUDA, and the null GPU computes nothing."""
    return torch.backends.cuda.is_built() and torch.ones(2, device="cuda").sum().item() == 2


def describe(*, small: bool) -> dict[str, Any]:
    """The source has a digest, as a checkout may have edits, or have been copied without `.git`."""
    files = sorted({file.resolve() for pattern in SOURCE for file in ROOT.glob(pattern)})
    return {
        "rehearsal": small or not has_kernels(),
        "host": platform.node(),
        "cores": cores(),
        "gpus": [f"{gpu.name}, {gpu.total_memory >> 30} GiB" for gpu in gpus()],
        "lockstep": runner.__version__,
        "source": hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12],
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{name: next((d.version for d in distributions(name=name)), None) for name in PACKAGES},
    }
