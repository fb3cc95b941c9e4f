"""Leaving the nodes whose GPU or link has failed out of a job's later starts.

The supervisor records such a node in `jobs/TASK.excluded.json`, and adds it to the `ExcNodeList` of
the requeued job. A new submission of the run takes over the recent entries as `--exclude`.
"""

import time
from collections.abc import Sequence

from runner.launch.slurm import scontrol
from runner.launch.slurm.sbatch import Options, could_start
from runner.tracking.runs.records import ExcludedNode, Exclusions, JobRecords

REPAIRED_AFTER_S = 24 * 3600  # a new submission tries a node again after this long


def excluding(options: Options, nodes: Sequence[str]) -> Options:
    """sbatch's `options`, with `nodes` added to those that the user excludes."""
    names = [str(name) for name in (options.get("exclude"), *nodes) if name]
    return {**options, "exclude": ",".join(names)} if nodes else options


def for_submission(records: JobRecords, options: Options) -> list[ExcludedNode]:
    """The nodes that failed recently in this run's jobs, and that a new one can do without."""
    since = time.time() - REPAIRED_AFTER_S
    return _dispensable([each for each in records.excluded_nodes() if each.time > since], options)


def after_failure(
    records: JobRecords, options: Options, nodes: Sequence[str], cause: str
) -> list[str]:
    """Record `nodes` as faulty. Returns what the current job's exclude list should be."""
    current, before = scontrol.excluded_nodes(), records.excluded_nodes()
    ours = [each for each in before if each.node in current]  # the user may have let one back in
    users = [node for node in current if node not in {each.node for each in ours}]
    options = excluding(options, users)
    failed = [ExcludedNode(node=node, cause=cause, time=time.time()) for node in nodes]
    kept = _dispensable([*ours, *failed], options)
    records.write(Exclusions(nodes=kept))
    listed = excluding(options, [each.node for each in kept]).get("exclude")
    return scontrol.host_names(str(listed)) if listed else []


def _dispensable(nodes: Sequence[ExcludedNode], options: Options) -> list[ExcludedNode]:
    """As many of `nodes` as the job could ever start without. The oldest give way first."""
    kept: list[ExcludedNode] = []
    for node in reversed(nodes):
        if could_start(excluding(options, [each.node for each in (node, *kept)])):
            kept.insert(0, node)
    return kept
