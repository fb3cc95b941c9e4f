"""Asking Slurm about jobs."""

import os
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

from runner.errors import RunError

TIMEOUT_S = 120
SQUEUE = ("squeue", "--all", "--array", "--states=all", "--format=%i|%T|%r|%Z")
SACCT = ("sacct", "--allocations", "--parsable2", "--format=JobID,State,Reason,WorkDir")
ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "DEADLINE",
    "PREEMPTED",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
)


class UnreachableError(RunError):
    """Slurm's commands are installed, but its controller doesn't answer."""


@dataclass(frozen=True)
class SlurmJob:
    state: str  # Slurm's name for it, such as PENDING
    reason: str = ""
    work_dir: str = ""


def slurm_jobs(ids: Collection[str], cluster: str | None = None) -> dict[str, SlurmJob]:
    """Those of the jobs that Slurm still knows, by an id such as `12` or `12_3`.

    squeue forgets a job some minutes after its end. sacct remembers, where a site runs it.
    """
    where = [f"--clusters={cluster}"] if cluster else []
    answer = _query([*SQUEUE, *where], ids)
    # squeue exits with 1 both for a lone id that it has forgotten and for an outage.
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise UnreachableError(f"Slurm doesn't answer: {answer.stderr.strip()}")
    found = _parse(answer.stdout)
    if forgotten := set(ids) - found.keys():
        # A job that has left the queue has ended, even if sacct missed that and shows it running.
        accounted = _parse(_query([*SACCT, *where], forgotten).stdout)
        found = {id: job for id, job in accounted.items() if job.state in ENDED} | found
    return found


def own_job_id() -> str:
    """The current job's id. In an array, the last job's SLURM_JOB_ID would mean all of them."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _query(command: list[str], ids: Collection[str]) -> subprocess.CompletedProcess[str]:
    jobs = ",".join(sorted({job.partition("_")[0] for job in ids}))
    # A user's own filters and formats for these commands would hide jobs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    try:
        return subprocess.run(
            [*command, "--noheader", f"--jobs={jobs}"],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            env=env,
        )
    except FileNotFoundError:  # the folder was copied from the cluster
        return subprocess.CompletedProcess(command, 0, "", "")
    except subprocess.TimeoutExpired as error:
        raise UnreachableError(f"Slurm doesn't answer: {error}") from error


def _parse(table: str) -> dict[str, SlurmJob]:
    rows = (line.split("|", 3) for line in table.splitlines() if line.count("|") >= 3)
    # sacct says "CANCELLED by 1000".
    return {job: SlurmJob(state.partition(" ")[0], *rest) for job, state, *rest in rows}
