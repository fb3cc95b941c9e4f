"""Reading a cluster's settings, and changing the current job, through scontrol."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Sequence

from runner.process import signals_blocked
from runner.tracking.runs.states import TIMEOUT_S, own_job_id

DEFAULT_MAX_ARRAY = 1000
REQUEUES_ON_EXIT_SINCE = (24, 5)


def max_array_size(cluster: str | None) -> int:
    """The most jobs that the cluster allows in one job array."""
    settings = _scontrol(*([f"--clusters={cluster}"] if cluster else []), "show", "config")
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks) *= *(\d+)", settings)
    return max(1, min([DEFAULT_MAX_ARRAY, *map(int, limits)]))  # a limit of 0 allows no arrays


def node_address() -> str:
    """The address at which Slurm's own daemons reach this node, whose name may be only an alias."""
    found = re.search(r"\bNodeAddr=(\S+)", _scontrol("show", "node", os.environ["SLURMD_NODENAME"]))
    return found[1] if found else socket.gethostname()


def is_requeued_on_exit() -> bool:
    """Whether Slurm itself requeues this job when it exits, as in a preemption's grace time.

    `scontrol requeue` would then leave the job marked as preempted, and Slurm would requeue it
    once more after it has finished.
    """
    version = re.search(r"(\d+)\.(\d+)", _scontrol("--version"))
    if not version or (int(version[1]), int(version[2])) < REQUEUES_ON_EXIT_SINCE:
        return False
    job = _scontrol("show", "job", own_job_id())
    partition = re.search(r"\bPartition=(\S+)", job)
    if not (partition and re.search(r"\bPreemptTime=\d", job) and "Requeue=1" in job):
        return False
    return bool(re.search(r"PreemptMode=\S*REQUEUE", _scontrol("show", "partition", partition[1])))


def requeue() -> str:
    """Requeue this job. Returns the reason if Slurm refuses."""
    return _change("requeue it", "requeue", own_job_id())


def excluded_nodes() -> list[str]:
    """Those that this job may not start on."""
    found = re.search(r"\bExcNodeList=([^\s(]\S*)", _scontrol("show", "job", own_job_id()))
    return host_names(found[1]) if found else []


def exclude(nodes: Sequence[str]) -> str:
    """Replace this job's exclude list. Returns the reason if Slurm refuses.

    Its owner may do that only while it is pending. It is from `requeue` on, and can't start again
    before this process has ended.
    """
    job, listed = f"JobId={own_job_id()}", f"ExcNodeList={','.join(nodes)}"
    return _change("change its exclude list", "update", job, listed)


def host_names(nodes: str) -> list[str]:
    """Each name in a list such as `gpu[1-3],big`, once. They are left as they are if that fails."""
    return list(dict.fromkeys(_scontrol("show", "hostnames", nodes).split())) or [nodes]


def _change(what: str, *arguments: str) -> str:
    with signals_blocked(signal.SIGTERM):  # which a requeue sends to all of the job's processes
        answer = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
    return f"Slurm didn't {what}: {answer.stderr.strip()}" if answer.returncode else ""


def _scontrol(*arguments: str) -> str:
    """Its output, which is empty if it fails, as in a container that has no scontrol."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S).stdout
    return ""
