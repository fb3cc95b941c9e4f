"""Reading a cluster's settings, and requeueing the current job, through scontrol."""

import contextlib
import os
import re
import socket
import subprocess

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
    answer = subprocess.run(["scontrol", "requeue", own_job_id()], capture_output=True, text=True)
    return f"Slurm didn't requeue it: {answer.stderr.strip()}" if answer.returncode else ""


def _scontrol(*arguments: str) -> str:
    """Its output, which is empty if it fails, as in a container that has no scontrol."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["scontrol", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S).stdout
    return ""
