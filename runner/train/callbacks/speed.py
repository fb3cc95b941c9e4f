"""The `flops`, `parameters` and `perf/*` metrics."""

import contextlib
import resource
import sys
import time
from pathlib import Path

import torch

from runner.assembly import flops_per_token, parameter_count
from runner.checkpoint.finding import Checkpoint
from runner.config.schema import Config
from runner.config.timeline import phase_configs
from runner.distributed.mesh import Mesh
from runner.distributed.spans import Stopwatch
from runner.train.loop import Callback, Order, Run
from runner.train.state import Snapshot, Stateful

# Vendors' peak dense TFLOP/s in half precision, by words in the device name. First match wins.
PEAK_TFLOPS = (
    ("GB200", 2500), ("B200", 2250), ("H200 NVL", 835), ("H200", 989), ("H100 NVL", 835),
    ("H100 PCIe", 756), ("H100", 989), ("A100", 312), ("A40", 150), ("A10G", 70), ("A10", 125),
    ("L40S", 362), ("L40", 181), ("L4", 121), ("V100", 125), ("T4", 65), ("RTX 4090", 165),
    ("RTX 3090", 71), ("MI300X", 1307),
)  # fmt: skip


class Speedometer(Callback, Stateful):
    """Times one step after another. It adds no collective, and never waits for a GPU."""

    order = Order.TIME

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.device, self.ranks = mesh.device, mesh.world.size
        self.flops_per_token = [flops_per_token(phase) for phase in phase_configs(config)]
        self.parameters = parameter_count(config)
        self.peak_tflops = config.profile.peak_tflops
        on_gpu = mesh.device.type == "cuda"
        if self.peak_tflops is None and on_gpu and config.precision.name != "fp32":
            self.peak_tflops = peak_tflops_of(torch.cuda.get_device_name(mesh.device))
        self.stopwatch = Stopwatch(mesh.device)
        self.flops = 0.0

    def save(self, snapshot: Snapshot) -> None:
        snapshot.counters["flops"] = self.flops

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.manifest.state["progress"]
        self.flops = saved["flops"] or self.flops_per_token[0] * saved["tokens"]  # if not counted

    def running(self, run: Run) -> contextlib.AbstractContextManager[object]:
        return self.stopwatch.running()

    def before_step(self, run: Run) -> None:
        self._started = time.perf_counter()

    def rank_values(self) -> dict[str, float]:
        seconds = self.stopwatch.read()
        busy = seconds["data"] + seconds["forward"] + seconds["backward"]
        return {"busy": busy, "memory": _peak_memory_mib(self.device)}

    def on_step(self, run: Run) -> None:
        tokens, by_rank = run.stats.tokens, run.stats.by_rank
        seconds = time.perf_counter() - self._started
        flops = self.flops_per_token[run.trainer.progress.phase] * tokens
        self.flops += flops
        run.log("flops", self.flops)
        run.log("parameters", self.parameters)
        flops_per_s = flops / seconds
        row = {
            "ranks": self.ranks,
            "step_s": seconds,
            "tokens_per_s": tokens / seconds,
            "peak_memory_mib": max(by_rank["memory"]),
            "flops_per_s": flops_per_s,
            "slowest_rank": by_rank["busy"].index(max(by_rank["busy"])),
            **{f"{name}_s": round(spent, 6) for name, spent in self.stopwatch.read().items()},
        }
        if self.peak_tflops is not None:
            row["mfu"] = flops_per_s / (self.ranks * self.peak_tflops * 1e12)
        self.stopwatch.reset()
        for key, value in row.items():
            run.log(f"perf/{key}", value)


def peak_tflops_of(device_name: str) -> float | None:
    words = f" {device_name.replace('-', ' ')} "
    return next((peak for name, peak in PEAK_TFLOPS if f" {name} " in words), None)


def _peak_memory_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # where getrusage also counts the program that started this one
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split(maxsplit=1)[0]) / 2**10
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
