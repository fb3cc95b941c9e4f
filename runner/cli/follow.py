"""`launcher.wait=true`: following submitted jobs until they end."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from runner.tracking.runs.records import JobRecords, JobResult
from runner.tracking.runs.slurm_queue import UnreachableError
from runner.tracking.runs.states import ACTIVE, JobState, states_of_records

log = logging.getLogger(__name__)

FILES_POLL_S = 0.5
# Slurm's controller serves the whole cluster, so the pause between queries doubles to a limit.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 30


def follow(all_records: Sequence[JobRecords]) -> None:
    """Log each change of state until all jobs have ended. A single job's output is shown too."""
    states: dict[JobRecords, JobState] = {}
    waiting, shown_bytes, all_recorded = list(all_records), 0, False
    queried_at, pause = time.monotonic(), FIRST_PAUSE_S
    try:
        while waiting:
            time.sleep(FILES_POLL_S)
            if not all_recorded and all(map(_has_recorded_its_end, waiting)):
                all_recorded, queried_at, pause = True, time.monotonic(), FIRST_PAUSE_S
            changed = {}
            if time.monotonic() >= queried_at + pause:
                changed = _changed_states(waiting, states)
                queried_at, pause = time.monotonic(), min(2 * pause, LONGEST_PAUSE_S)
                states |= changed
            if len(all_records) == 1 and (state := states.get(all_records[0])) and state.log:
                shown_bytes += _show_new_lines(state.log, shown_bytes)
            for records, state in changed.items():
                log.info("%s: %s", records.folder, state.summary)
            waiting = [r for r in waiting if r not in changed or changed[r].state in ACTIVE]
    except KeyboardInterrupt:
        log.warning("the jobs keep running; the same command follows them again, scancel ends them")
        raise


def _has_recorded_its_end(records: JobRecords) -> bool:
    return (result := records.read(JobResult)) is not None and result.state not in ACTIVE


def _changed_states(
    waiting: Sequence[JobRecords], before: dict[JobRecords, JobState]
) -> dict[JobRecords, JobState]:
    try:
        now = states_of_records(waiting)
    except UnreachableError as error:
        log.warning("%s", error)
        return {}
    return {r: s for r, s in now.items() if r not in before or before[r].state != s.state}


def _show_new_lines(output: Path, start: int) -> int:
    """Print the whole lines after the offset `start`, and return their size."""
    if not output.exists():
        return 0
    with output.open("rb") as file:
        file.seek(start)
        lines = b"".join(line for line in file if line.endswith(b"\n"))
    print(lines.decode(errors="replace"), end="", flush=True)
    return len(lines)
