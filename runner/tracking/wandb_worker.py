"""The process that follows a run's `metrics.jsonl` and hands its rows to wandb.

Its arguments are the run's folder and a mode. A byte on its input is the run's exit status, and
the end of its input means that the rank has died. It answers in lines that begin with `online`,
`offline` or `failed`.
"""

import html
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from runner.tracking.metrics import METRICS
from runner.tracking.rows import offset_of, rows_between
from runner.tracking.wandb_folder import WandbFolder
from runner.tracking.wandb_segments import repair_segments

if TYPE_CHECKING:
    from wandb import Run

SAMPLES_KEY = "generated"
POLL_S = 0.5
SETTLED_S = 20  # by then wandb has written a row to its own log, even at its default of 15 s


def main(run_dir: Path, mode: str) -> None:
    ending: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(target=_listen_to_rank, args=(ending,), daemon=True).start()
    folder = WandbFolder(run_dir)
    repair_segments(folder.path)
    order = json.loads(folder.order.read_text())
    sys.argv = order["argv"]  # wandb shows it as the run's command
    run = _join_run(run_dir, mode, order["init"])
    _say("offline" if run.offline else f"online {run.url}")

    # Only the server knows what has reached it.
    step = folder.delivered() if run.offline else dict(run.summary.items()).get("step", 0)
    step = settling = min(step, order["first_step"] - 1)
    settling_since, status = time.monotonic(), None
    with (run_dir / METRICS).open("rb") as metrics, folder.samples.open("a+b") as samples:
        metrics.seek(offset_of(metrics, step + 1))
        samples.seek(0)
        first = step + 1
        while True:
            for row in rows_between(metrics, metrics.tell()):
                run.log(row)
                step = int(row["step"])
            for entry in _new_samples(samples, first):
                run.log(entry)
            if status is not None:
                break
            if run.offline and time.monotonic() - settling_since > SETTLED_S:
                folder.mark_delivered(settling)
                settling, settling_since = step, time.monotonic()
            try:
                status = ending.get(timeout=POLL_S)
            except queue.Empty:
                continue
    run.summary["step"] = step  # samples of an earlier step may have come last
    run.finish(status)
    folder.mark_delivered(step)


def _listen_to_rank(ending: "queue.SimpleQueue[int]") -> None:
    while word := os.read(0, 1):
        ending.put(int(word))
    os._exit(1)


def _say(text: str) -> None:
    """In one short write, which a pipe keeps whole."""
    os.write(1, " ".join(text.split()).encode(errors="replace")[:500] + b"\n")


def _join_run(run_dir: Path, mode: str, arguments: dict[str, Any]) -> "Run":
    import wandb

    if mode != "offline" and not wandb.login(prompt=False, verify=False):
        if mode == "online":
            raise PermissionError("there are no credentials; run `wandb login`")
        mode = "offline"
    run = wandb.init(
        **arguments,
        dir=run_dir,
        mode="offline" if mode == "offline" else "online",
        resume="allow",
        allow_val_change=True,
        settings=wandb.Settings(console="off", x_stats_pid=os.getppid()),
    )
    # Our own step is the axis: wandb drops rows whose `step=` repeats after a resume.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run


def _new_samples(file: BinaryIO, first_step: int) -> Iterator[dict[str, Any]]:
    """As HTML, which stays in the run's folder. A table would be staged in the user's home."""
    import wandb

    while (line := file.readline()).endswith(b"\n"):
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
    file.seek(-len(line), os.SEEK_CUR)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except BaseException as error:
        traceback.print_exc()
        _say(f"failed {str(error) or repr(error)}")
        os._exit(1)  # at a normal exit, wandb would wait for its server
