"""A process that has GPUs, real or emulated, in which tests run their commands and functions.

The tests' own process sees no GPU, so the rest of the suite is the same on every machine.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from runner.__main__ import main
from runner.launch import local
from tests.cuda import emulator
from tests.support import metrics, tiny

REAL_GPUS_VARIABLE = "LOCKSTEP_REAL_GPUS"  # CUDA_VISIBLE_DEVICES as it was, if it was set
PATIENCE_S = 280


def real_gpus():
    """The entries of CUDA_VISIBLE_DEVICES for this machine's GPUs."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if (listed := os.environ.get(REAL_GPUS_VARIABLE, "all")) != "all":
        env["CUDA_VISIBLE_DEVICES"] = listed
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
    return (listed.split(",") if listed != "all" else list(map(str, range(count))))[:count]


class Finished(NamedTuple):
    status: int
    output: str


class GpuMachine:
    def __init__(self, gpus):
        self.emulated = not gpus
        self.gpus = gpus or list(map(str, range(emulator.DEVICES)))
        self._process = None

    def call(self, function, *arguments, gpus=None):
        """`function(*arguments)`, with at most `gpus` GPUs visible."""
        env = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[:gpus])}
        env |= {name: os.environ[name] for name in os.environ.keys() & {"LOCKSTEP_CACHE"}}
        if self._process is None:
            with mock.patch.dict(os.environ, emulator.environment() if self.emulated else env):
                self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._pid = self._process.submit(_warm_up).result(PATIENCE_S)
        try:
            return self._process.submit(_call, function, arguments, env).result(PATIENCE_S)
        except TimeoutError:
            os.kill(self._pid, 9)
            self.close()
            raise

    def run(self, *arguments, gpus=None):
        """The main command."""
        return self.call(_run_command, arguments, gpus=gpus)

    def train(self, run_dir, *overrides, gpus=None):
        """Train a tiny model with `device=auto`, which must choose CUDA, by default in fp32."""
        command = tiny(f"run_dir={run_dir}", "device=auto", "precision=fp32", *overrides)
        status, output = self.run(*command, gpus=gpus)
        assert status == 0 and "(cuda, " in output, output
        return metrics(run_dir)

    def close(self):
        process, self._process = self._process, None
        if process is not None:
            process.shutdown()


def _warm_up():
    preload = ["tests.support", "runner.job.train"]
    multiprocessing.set_forkserver_preload([*local.PRELOAD, *preload])
    multiprocessing.forkserver.ensure_running()
    return os.getpid()


def _call(function, arguments, env):
    os.environ.update(env)
    return function(*arguments)


def _run_command(arguments):
    with tempfile.TemporaryFile("w+", errors="replace") as output, contextlib.ExitStack() as stack:
        for number in (1, 2):  # the ranks inherit these
            stack.callback(os.close, kept := os.dup(number))
            stack.callback(os.dup2, kept, number)
            os.dup2(output.fileno(), number)
        status = main(arguments)
        sys.stdout.flush()
        output.seek(0)
        return Finished(status, output.read())
