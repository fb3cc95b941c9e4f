"""Mirroring `metrics.jsonl` to one wandb run, at no risk to training.

The rank never imports wandb, and never waits for it before the end. A worker process follows the
file and talks to wandb. If it fails, it is restarted, offline if need be.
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

from runner.config.schema import Config
from runner.tracking.wandb_folder import WandbFolder
from runner.tracking.wandb_privacy import public_command, public_config, public_environment
from runner.tracking.wandb_segments import repair_segments

log = logging.getLogger(__name__)

MAX_WORKER_RESTARTS = 2
WAIT_AFTER_ERROR_S = 4  # a failed job must end soon, and the next launch delivers the rest
WANDB_DEFAULTS = {"WANDB_ERROR_REPORTING": "false", "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1"}


class WandbMirror:
    """Every restart joins the same run. Nothing that goes wrong here stops training."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        self.config, self.run_dir, self.folder = config, run_dir, WandbFolder(run_dir)
        self.mode: str = config.wandb.chosen_mode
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

    def _write_worker_input(self, first_step: int) -> None:
        folder, wandb = self.folder, self.config.wandb
        folder.path.mkdir(exist_ok=True)
        if folder.delivered() >= first_step:  # steps that are replayed are delivered again
            folder.mark_delivered(first_step - 1)
        agent_entity, agent_project = folder.agent_project()
        init = {
            "project": wandb.project or agent_project or wandb.chosen_project,
            "entity": wandb.entity or agent_entity,
            "group": wandb.group,
            "name": wandb.name or self.run_dir.resolve().name,
            "tags": wandb.tags or None,
            "config": public_config(self.config),
        }
        content = {"init": init, "first_step": first_step, "argv": public_command(sys.argv)}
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
        environment = WANDB_DEFAULTS | public_environment()
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        for name in ("WANDB_MODE", "WANDB_SERVICE"):  # the service would be another program's
            environment.pop(name, None)
        module = "runner.tracking.wandb_worker"
        with folder.log.open("ab") as errors, _stop_signals_blocked():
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
        self._read_messages(
            2
        )  # the service holds the pipe too, until it sees that its parent is gone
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


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Slurm signals all of a job's processes. A child started in here inherits the blocked set."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
