"""The process that follows a run's `metrics.jsonl` and hands its rows to wandb.

Its arguments are the run's folder and a mode. A byte on its stdin is the run's exit status, and
the end of its stdin means that the rank has died. On stdout it sends lines that begin with
`online`, `offline`, `warning` or `failed`.
"""

import contextlib
import html
import json
import os
import queue
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from runner.tracking.metrics import METRICS, offset_of, rows_between
from runner.tracking.wandb_folder import WandbFolder, repair_segments

if TYPE_CHECKING:
    from wandb import Run

SAMPLES_KEY = "generated"
POLL_S = 0.5
FLUSHED_AFTER_S = 20  # by then wandb has written a row to its segment, even at its default of 15 s
FIRST_INIT_TIMEOUT_S = 5  # well within `wandb.wait_s`, so that a short launch learns the cause too
# wandb has no exception class or status field for either of these.
DELETED_RUN = re.compile(r"HTTP 4(09|10)\b|previously created and deleted")
UPLOAD_FAILED = b"filestream: fatal error: "


def main(run_dir: Path, mode: str) -> None:
    exit_status: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(target=_watch_rank, args=(exit_status,), daemon=True).start()
    folder = WandbFolder(run_dir)
    repair_segments(folder.path)
    given = json.loads(folder.worker_input.read_text())
    sys.argv = given["argv"]  # wandb shows it as the run's command
    run = _join_run(folder, mode, given["init"], given["settings"])
    _send("offline" if run.offline else f"online {run.url}")

    # Only the server knows what has reached it.
    step = folder.delivered() if run.offline else dict(run.summary.items()).get("step", 0)
    step = min(step, given["first_step"] - 1)
    if not run.offline:  # all later steps are sent now, so `wandb sync` must not repeat them
        folder.mark_delivered(step)
        folder.mark_segments_synced()
    first_step, unflushed_step, unflushed_since, status = step + 1, step, time.monotonic(), None
    with (
        (run_dir / METRICS).open("rb") as metrics,
        folder.samples.open("a+b") as samples,
        Path(run.settings.log_internal).open("a+b") as wandb_log,
    ):
        metrics.seek(offset_of(metrics, first_step))
        samples.seek(0)
        wandb_log.seek(0)
        while True:
            for row in rows_between(metrics, metrics.tell()):
                run.log(row)
                step = int(row["step"])
            for entry in _new_samples(samples, first_step):
                run.log(entry)
            if status is not None:
                break
            _raise_if_upload_failed(wandb_log)
            if run.offline and time.monotonic() - unflushed_since > FLUSHED_AFTER_S:
                folder.mark_delivered(unflushed_step)
                unflushed_step, unflushed_since = step, time.monotonic()
            with contextlib.suppress(queue.Empty):
                status = exit_status.get(timeout=POLL_S)
        run.summary["step"] = step  # samples of an earlier step may have come last
        run.finish(status)
        _raise_if_upload_failed(wandb_log)
    folder.mark_delivered(step)


def _watch_rank(exit_status: "queue.SimpleQueue[int]") -> None:
    while byte := os.read(0, 1):
        exit_status.put(int(byte))
    os._exit(1)


def _send(message: str) -> None:
    """Send a line to the rank in one short write, which a pipe keeps whole."""
    os.write(1, " ".join(message.split()).encode(errors="replace")[:500] + b"\n")


def _join_run(
    folder: WandbFolder, mode: str, arguments: dict[str, Any], settings: dict[str, Any]
) -> "Run":
    import wandb

    if mode != "offline" and not wandb.login(prompt=False, verify=False):
        if mode == "online":
            raise PermissionError("there are no credentials; run `wandb login`")
        mode = "offline"

    def init(**more: Any) -> "Run":
        return wandb.init(
            **arguments,
            id=folder.run_id(),
            dir=folder.path.parent,
            mode="offline" if mode == "offline" else "online",
            resume="allow",
            allow_val_change=True,
            settings=wandb.Settings(console="off", x_stats_pid=os.getppid(), **settings, **more),
        )

    if mode == "offline" or not folder.saved_id():
        run = init()
    else:
        try:  # wandb retries a deleted run's id until its time-out, and only then gives the cause
            run = init(init_timeout=FIRST_INIT_TIMEOUT_S)
        except wandb.errors.CommError as error:
            if DELETED_RUN.search(error.message):
                deleted, new = folder.saved_id(), folder.start_new_run()
                _send(f"warning the wandb run {deleted} was deleted, so all steps go to run {new}")
            wandb.teardown()
            run = init()
    if run.id != folder.saved_id():  # `wandb agent` overrides the id, the project and the entity
        folder.start_new_run(run.id)
        folder.save_agent_project(run.entity, run.project)
    # Our own step is the axis: wandb drops rows whose `step=` repeats after a resume.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run


def _raise_if_upload_failed(wandb_log: BinaryIO) -> None:
    """Once the server refuses rows, wandb drops all later ones, yet `log` and `finish` succeed.

    Its `stop_on_fatal_error` is polled every 15 s and never during `finish`, so only its log tells.
    """
    for line in _new_lines(wandb_log):
        if UPLOAD_FAILED in line:
            raise ConnectionError(json.loads(line)["msg"].removeprefix(UPLOAD_FAILED.decode()))


def _new_lines(file: BinaryIO) -> Iterator[bytes]:
    """The whole lines that a growing file has gained."""
    while (line := file.readline()).endswith(b"\n"):
        yield line
    file.seek(-len(line), os.SEEK_CUR)


def _new_samples(file: BinaryIO, first_step: int) -> Iterator[dict[str, Any]]:
    """Each as HTML, which stays in the run's folder. A table would be staged in the user's home."""
    import wandb

    for line in _new_lines(file):
        try:
            entry = json.loads(line)
        except ValueError:  # a crash left half a line
            continue
        if entry["step"] >= first_step:
            page = "<hr>".join(
                f'<pre style="white-space: pre-wrap"><b>{html.escape(prompt)}</b>'
                f"{html.escape(continuation)}</pre>"
                for prompt, continuation in entry["samples"]
            )
            page = page.encode("ascii", "xmlcharrefreplace").decode()
            yield {"step": entry["step"], SAMPLES_KEY: wandb.Html(page, data_is_not_path=True)}


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except BaseException as error:
        traceback.print_exc()
        _send(f"failed {str(error) or repr(error)}")
        os._exit(1)  # at a normal exit, wandb would wait for its server
