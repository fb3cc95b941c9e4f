"""A user's optimizer that stops at one step of one rank, and there does what a test tells it."""

import ctypes
import multiprocessing
import os
import signal
import time
from pathlib import Path

import torch

STEP = 3


class Trap(torch.optim.AdamW):
    """`$TRAP` names a folder. The last rank leaves its pid in `reached`, and waits for `do`."""

    def __init__(self, groups, config):
        super().__init__(groups, config.lr)
        self.steps = 0

    def step(self):
        self.steps += 1
        connected = torch.distributed.is_initialized()
        last = (
            not connected or torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        )
        if self.steps == STEP and last and "TRAP" in os.environ:
            spring(Path(os.environ["TRAP"]))
        super().step()


def spring(folder):
    if (folder / "reached").exists():
        return
    signals, heed = [], signal.getsignal(signal.SIGTERM)
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda *given: signals.append(heed(*given)))
    (folder / "pid").write_text(str(os.getpid()))
    (folder / "pid").rename(folder / "reached")
    while not (folder / "do").exists():
        time.sleep(0.05)
    match (folder / "do").read_text():
        case "raise":
            raise ValueError("the trap has sprung")
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "abort":  # as NCCL's watchdog does
            os.abort()
        case "lose the GPU":
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")
        case "exit":
            os._exit(3)
        case "await a signal":
            while not signals:
                time.sleep(0.05)
        case "press Ctrl-C":
            launcher = multiprocessing.parent_process()
            os.kill(launcher.pid if launcher else os.getpid(), signal.SIGINT)
            while launcher and not signals:
                time.sleep(0.05)
        case "hang":
            hang_with_the_gil()


def hang_with_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(3600)
