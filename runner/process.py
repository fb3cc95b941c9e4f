"""What the operating system gives this process and its children: cores, memory and signals."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Those that the process is bound to, as by Slurm or `taskset`. macOS binds none."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def granted_cores() -> int:
    """`usable_cores`, within a container's quota and a Slurm allocation that binds nothing."""
    quotas = [text.split() for text in _cgroup_values("", "cpu.max")]
    old = (_cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(*old, strict=False))
    limits = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        limits.append(int(allocated))
    return max(1, min([usable_cores(), *limits]))


def available_memory() -> int:
    """In bytes, within the limit of a container or a Slurm job."""
    import psutil

    limits = _cgroup_values("", "memory.max") + _cgroup_values("memory", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *(int(n) for n in limits if n.isdigit())])


def _cgroup_values(controller: str, name: str) -> list[str]:
    """The file `name` of this process's cgroup and of those above. Version 2 has no controller."""
    values = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in controllers.split(",") else ():
            with contextlib.suppress(OSError):
                values.append((CGROUPS / controller / group / name).read_text().strip())
    return values


@contextlib.contextmanager
def signals_blocked(*numbers: int) -> Iterator[None]:
    """A child that is started in here keeps them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
