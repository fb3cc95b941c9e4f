"""Mirroring `metrics.jsonl` to one wandb run, at no risk to training.

The rank never imports wandb, and never waits for it before the end. A process of its own, the
courier, follows the file and talks to wandb. If it fails, another takes its place.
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
from runner.tracking.wandb_segments import repair_segments

log = logging.getLogger(__name__)

SPARE_COURIERS = 2
WAIT_AFTER_ERROR_S = 4  # a failed job must end soon, and the next launch delivers the rest
WANDB_DEFAULTS = {"WANDB_ERROR_REPORTING": "false", "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "1"}
SLURM_IDS = (
    *("JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT"),
    *("JOB_PARTITION", "JOB_NODELIST", "CLUSTER_NAME"),
)


class WandbMirror:
    """Every restart joins the same run. Nothing that goes wrong here stops training."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        self.config, self.run_dir, self.folder = config, run_dir, WandbFolder(run_dir)
        self.mode: str = config.wandb.chosen_mode
        self.worker: _Worker | None = None
        self.spares = SPARE_COURIERS

    def write(self, row: Mapping[str, float]) -> None:
        """Call it once `row` is in `metrics.jsonl`, which is where the courier takes it from."""
        with self._harmlessly():
            if self.worker is None and self.mode != "disabled":
                self._place_order(first_step=int(row["step"]))
                self.worker = _Worker(self.folder, self.mode)
            elif self.worker is not None and self.worker.has_ended():
                self._replace(self.worker)

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Log (prompt, continuation) pairs."""
        if self.mode != "disabled":
            with self._harmlessly():
                self.folder.path.mkdir(exist_ok=True)
                with self.folder.samples.open("a") as file:
                    file.write(json.dumps({"step": step, "samples": samples}) + "\n")

    def close(self) -> None:
        """Give each courier `wandb.wait_s` to finish, or less while an error is on its way out."""
        error, wait_s = sys.exception(), self.config.wandb.wait_s
        if error is not None:
            self.spares, wait_s = 0, min(wait_s, WAIT_AFTER_ERROR_S)
        try:
            with self._harmlessly():
                while self.worker is not None and not isinstance(error, KeyboardInterrupt):
                    if self.worker.finish(failed=error is not None, wait_s=wait_s):
                        break
                    self._replace(self.worker)
        finally:
            self._turn_off()

    def _place_order(self, first_step: int) -> None:
        folder, wandb = self.folder, self.config.wandb
        folder.path.mkdir(exist_ok=True)
        if folder.delivered() >= first_step:  # steps that are replayed are delivered again
            folder.mark_delivered(first_step - 1)
        tree = json.loads(self.config.model_dump_json())
        tree["launcher"].pop("setup")  # shell lines, which may export secrets
        names = {name.lower(): f"SLURM_{name}" for name in SLURM_IDS}
        if ids := {key: os.environ[name] for key, name in names.items() if name in os.environ}:
            tree["slurm"] = ids
        init = {
            "id": folder.run_id(),
            "project": wandb.chosen_project,
            "entity": wandb.entity,
            "group": wandb.group,
            "name": wandb.name or self.run_dir.resolve().name,
            "tags": wandb.tags or None,
            "config": tree,
        }
        folder.order.write_text(
            json.dumps({"init": init, "first_step": first_step, "argv": sys.argv})
        )

    def _replace(self, worker: "_Worker") -> None:
        # Slurm's SIGTERM ends wandb's service process, which says nothing about the server.
        cut_off = worker.joined and worker.has_ended()
        cause, self.worker = worker.dismiss(), None
        if not self.spares or (worker.mode == "offline" and not cut_off):
            log.warning("wandb may lack steps that metrics.jsonl has: %s", cause)
            self.mode = "disabled"
            return
        if cut_off and self.spares > 1:
            log.debug("wandb starts again: %s", cause)
        else:
            log.warning("wandb failed, and goes on offline: %s", cause)
            self.mode = "offline"
        self.spares -= 1
        self.worker = _Worker(self.folder, self.mode)

    def _turn_off(self) -> None:
        worker, self.worker, self.mode = self.worker, None, "disabled"
        if worker is not None:
            worker.dismiss()

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb is off, so metrics go to metrics.jsonl alone: %s", error)
            self._turn_off()


class _Worker:
    """The rank's end of `wandb_courier`, which dies when the pipe to its input closes."""

    def __init__(self, folder: WandbFolder, mode: str) -> None:
        self.folder, self.mode = folder, mode
        self.joined, self.cause = False, ""
        environment = {**WANDB_DEFAULTS, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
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
        self._listen(0)
        return self.process.poll() is not None

    def finish(self, failed: bool, wait_s: float) -> bool:
        """Whether it delivered everything in time."""
        with contextlib.suppress(BrokenPipeError):
            self.input.write(b"1" if failed else b"0")
        deadline = time.monotonic() + wait_s
        self._listen(wait_s)
        try:
            return self.process.wait(max(0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            self.cause = f"it didn't finish within {wait_s:g} s (wandb.wait_s)"
            return False

    def dismiss(self) -> str:
        """End it and wandb's service process. Returns why it hadn't finished."""
        self.process.kill()
        self.process.wait()
        self._listen(2)  # the service holds the pipe too, until it sees that its parent is gone
        self.input.close()
        self.output.close()
        repair_segments(self.folder.path)
        cause = self.cause or f"its process ended with status {self.process.returncode}"
        return f"{cause}; see {self.folder.log}"

    def _listen(self, wait_s: float) -> None:
        """Act on what the courier says, until it has hung up or the time is over."""
        deadline, pipe = time.monotonic() + wait_s, select.poll()
        pipe.register(self.output, select.POLLIN)
        while pipe.poll(1000 * max(0, deadline - time.monotonic())):
            if not (said := self.output.read(2**16)):
                return
            for line in said.decode(errors="replace").splitlines():
                word, _, rest = line.partition(" ")
                if word in ("online", "offline"):
                    self.mode, self.joined = word, True
                    log.info("wandb is %s: %s", word, rest or self.folder.offline_hint())
                elif word == "failed":
                    self.cause = rest


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A child inherits the block. Slurm signals all of a job's processes, but the rank decides."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
