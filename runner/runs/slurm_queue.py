"""Asking Slurm about jobs."""

import os
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

from runner.errors import RunError

TIMEOUT_S = 120


class UnreachableError(RunError):
    """Slurm is there, but doesn't answer."""


@dataclass(frozen=True)
class SlurmJob:
    state: str  # in Slurm's words
    reason: str = ""
    work_dir: str = ""


def slurm_jobs(ids: Collection[str]) -> dict[str, SlurmJob]:
    """Those of the jobs that Slurm still knows, by an id such as `12` or `12_3`.

    squeue forgets a job some minutes after its end. sacct remembers, where a site runs it.
    """
    found: dict[str, SlurmJob] = {}
    if ids:
        answer = _ask("squeue", "--all", "--array", "--states=all", "--format=%i|%T|%r|%Z", ids=ids)
        if answer.returncode and "Invalid job id" not in answer.stderr:
            raise UnreachableError(f"Slurm doesn't answer: {answer.stderr.strip()}")
        found = _parse(answer.stdout)
    if rest := set(ids) - found.keys():
        answer = _ask(
            "sacct", "--allocations", "--parsable2", "--format=JobID,State,Reason,WorkDir", ids=rest
        )
        found = _parse(answer.stdout) | found
    return found


def own_job_id() -> str:
    """The id of the job that this is. In an array, one's plain id would mean all of them."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _ask(*command: str, ids: Collection[str]) -> subprocess.CompletedProcess[str]:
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
