"""Mirroring `metrics.jsonl` to one wandb run, at no risk to training.

Rank 0 never imports wandb, and never waits for it before the end. A worker process
(`wandb_worker.py`) follows the file and talks to wandb:

    rank 0 ──appends──> metrics.jsonl ──follows──> worker ──> wandb's server, or an offline segment
           ──stdin: the run's exit status────────>
           <──stdout: online, offline, warning, failed──

    1. The first `write` of a launch starts the worker, which joins the run's id (`WandbFolder`).
    2. The worker sends the rows after the last delivered step, and then each new one.
    3. Later `write`s only check that it lives. If not, it is restarted, offline if need be.
    4. `close` sends the exit status, and waits up to `wandb.wait_s` for the delivery.

For example, if a launch is killed at step 90 with 70 steps delivered and a checkpoint at step 80,
the next launch's worker sends 71 to 80 from the file, and then follows the steps from 81.
"""

import contextlib
import json
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.config import keys
from runner.config.schema import Config
from runner.config.sharing import PublicView, as_tree, public_command
from runner.process import signals_blocked
from runner.tracking.metrics import read_metrics
from runner.tracking.wandb_folder import WandbFolder, repair_segments

log = logging.getLogger(__name__)

MAX_WORKER_RESTARTS = 2
WAIT_AFTER_ERROR_S = 4  # a failed job must end soon, and the next launch delivers the rest
WANDB_DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SAVE_CODE": "false",  # or an account's setting uploads `git diff`, presets included
    "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1",
}
# wandb uploads every variable that starts with SLURM_, and SLURM_JWT is a credential.
PUBLIC_SLURM_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_NODELIST",
    "SLURM_CLUSTER_NAME",
)
LONGEST_TAG = 64


class WandbMirror:
    """Every restart joins the same run. Nothing that goes wrong here stops training."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        self.config, self.run_dir, self.folder = config, run_dir, WandbFolder(run_dir)
        self.public = PublicView(keys.values(config))
        self.mode = self._choose_mode()
        self.worker: _Worker | None = None
        self.restarts_left = MAX_WORKER_RESTARTS

    def write(self, row: Mapping[str, float]) -> None:
        """Call it once `row` is in `metrics.jsonl`, which is where the worker reads it."""
        with self._errors_as_warnings():
            if self.worker is None and self.mode != "disabled":
                self._write_worker_input(first_step=int(row["step"]))
                self.worker = _Worker(self.folder, self.mode)
            elif self.worker is not None and self.worker.has_ended():
                self._restart(self.worker)

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Log (prompt, continuation) pairs."""
        if self.public.is_from_environment("generate.during_training"):
            samples = [(self.public.message(a), self.public.message(b)) for a, b in samples]
        if self.mode != "disabled":
            with self._errors_as_warnings():
                self.folder.path.mkdir(exist_ok=True)
                with self.folder.samples.open("a") as file:
                    file.write(json.dumps({"step": step, "samples": samples}) + "\n")

    def close(self) -> None:
        """Give each worker `wandb.wait_s` to finish, or less if training has failed."""
        error, wait_s = sys.exception(), self.config.wandb.wait_s
        if error is not None:
            self.restarts_left, wait_s = 0, min(wait_s, WAIT_AFTER_ERROR_S)
        try:
            with self._errors_as_warnings():
                while self.worker is not None and not isinstance(error, KeyboardInterrupt):
                    if self.worker.finish(failed=error is not None, wait_s=wait_s):
                        break
                    self._restart(self.worker)
        finally:
            self._turn_off()

    def _choose_mode(self) -> str:
        """Going online sends all earlier steps too, so a run keeps its mode unless told otherwise.

        The result `auto` means online if there are credentials.
        """
        wandb = self.config.wandb
        if wandb.chosen_mode != "auto":
            return wandb.chosen_mode
        if mode := self.folder.last_mode():
            return mode
        if any(read_metrics(self.run_dir)):  # steps that left no trace in wandb/
            log.info("wandb stays off, as for the earlier steps; wandb.mode=online sends them all")
            return "disabled"
        return "auto" if wandb.asks_for_uploads else "offline"

    def _write_worker_input(self, first_step: int) -> None:
        folder, wandb, public = self.folder, self.config.wandb, self.public.values
        folder.path.mkdir(exist_ok=True)
        folder.save_mode(self.mode)
        if folder.delivered() >= first_step:  # steps that are replayed are delivered again
            folder.mark_delivered(first_step - 1)
        agent_entity, agent_project = folder.agent_project()
        name = public["wandb.name"] or os.environ.get("WANDB_NAME")
        tags = public["wandb.tags"]
        if isinstance(tags, str):  # an expression
            tags = [tag for tag in wandb.tags if tag in tags] + [tags]
        init = {
            "project": wandb.project or agent_project or wandb.chosen_project,
            "entity": wandb.entity or agent_entity,
            "group": public["wandb.group"],
            "name": name or self.public.folder_name(self.run_dir.absolute().name),
            "tags": [tag[:LONGEST_TAG] for tag in tags] or None,
            "config": as_tree(public | _slurm_ids()),
        }
        # wandb's description of the machine and the command has the run's folder in it.
        settings = {"x_disable_meta": True} if self.public.is_from_environment("run_dir") else {}
        content: dict[str, Any] = {"init": init, "settings": settings, "first_step": first_step}
        content["argv"] = public_command(sys.argv)
        folder.worker_input.write_text(json.dumps(content))

    def _restart(self, worker: "_Worker") -> None:
        # A worker that had joined the run may have lost only wandb's service, to Slurm's SIGTERM.
        was_interrupted = worker.joined and worker.has_ended()
        cause, self.worker = worker.terminate(), None
        if not self.restarts_left or (worker.mode == "offline" and not was_interrupted):
            log.warning("wandb may lack steps that metrics.jsonl has: %s", cause)
            self.mode = "disabled"
            return
        if was_interrupted and self.restarts_left > 1:
            log.debug("wandb is restarted: %s", cause)
        else:
            log.warning("wandb failed, and continues offline: %s", cause)
            self.mode = "offline"
        self.restarts_left -= 1
        self.worker = _Worker(self.folder, self.mode)

    def _turn_off(self) -> None:
        worker, self.worker, self.mode = self.worker, None, "disabled"
        if worker is not None:
            worker.terminate()

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb is off, so metrics go to metrics.jsonl alone: %s", error)
            self._turn_off()


class _Worker:
    """A running `wandb_worker` process, which exits when the pipe to its stdin closes."""

    def __init__(self, folder: WandbFolder, mode: str) -> None:
        self.folder, self.mode = folder, mode
        self.joined, self.cause = False, ""
        environment = WANDB_DEFAULTS | {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SLURM_") or name in PUBLIC_SLURM_VARIABLES
        }
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        for name in ("WANDB_MODE", "WANDB_SERVICE"):  # the service would be another program's
            environment.pop(name, None)
        module = "runner.tracking.wandb_worker"
        # Slurm signals all of a job's processes.
        stops = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        with folder.log.open("ab") as errors, signals_blocked(*stops):
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, folder.path.parent.absolute(), mode],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                start_new_session=True,
            )
        assert self.process.stdin is not None and self.process.stdout is not None
        self.input, self.output = self.process.stdin, self.process.stdout

    def has_ended(self) -> bool:
        self._read_messages(0)
        return self.process.poll() is not None

    def finish(self, failed: bool, wait_s: float) -> bool:
        """Tell it that the run has ended. Returns whether it delivered everything in time."""
        with contextlib.suppress(BrokenPipeError):
            self.input.write(b"1" if failed else b"0")
        deadline = time.monotonic() + wait_s
        self._read_messages(wait_s)
        try:
            return self.process.wait(max(0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            self.cause = f"it didn't finish within {wait_s:g} s (wandb.wait_s)"
            return False

    def terminate(self) -> str:
        """End it and wandb's service process. Returns why it hadn't finished."""
        self.process.kill()
        self.process.wait()
        # The service holds the pipe too, until it sees that its parent is gone.
        self._read_messages(wait_s=2)
        self.input.close()
        self.output.close()
        repair_segments(self.folder.path)
        cause = self.cause or f"its process ended with status {self.process.returncode}"
        return f"{cause}; see {self.folder.log}"

    def _read_messages(self, wait_s: float) -> None:
        """Handle the worker's messages until it closes its stdout or `wait_s` has passed."""
        deadline, pipe = time.monotonic() + wait_s, select.poll()
        pipe.register(self.output, select.POLLIN)
        while pipe.poll(1000 * max(0, deadline - time.monotonic())):
            if not (chunk := self.output.read(2**16)):
                return
            for line in chunk.decode(errors="replace").splitlines():
                kind, _, rest = line.partition(" ")
                if kind in ("online", "offline"):
                    self.mode, self.joined = kind, True
                    log.info("wandb is %s: %s", kind, rest or self.folder.offline_hint())
                elif kind == "warning":
                    log.warning("%s", rest)
                elif kind == "failed":
                    self.cause = rest


def _slurm_ids() -> dict[str, str]:
    found = (name for name in PUBLIC_SLURM_VARIABLES if name in os.environ)
    return {name.lower().replace("_", ".", 1): os.environ[name] for name in found}
