"""The `perf/*` metrics."""

import time
from collections.abc import Mapping, Sequence

import torch

from runner.config.schema import Config
from runner.parallel.mesh import Mesh
from runner.parallel.spans import Stopwatch
from runner.tracking.memory import peak_memory_mib

# The makers' dense TFLOP/s in half precision, by a part of the device's name. First match wins.
PEAK_TFLOPS = (
    *(("GB200", 2500), ("B200", 2250), ("H200 NVL", 835), ("H200", 989), ("H100 NVL", 835)),
    *(("H100 PCIe", 756), ("H100", 989), ("A100", 312), ("A40", 150), ("A10G", 70), ("A10", 125)),
    *(("L40S", 362), ("L40", 181), ("L4", 121), ("V100", 125), ("T4", 65), ("RTX 4090", 165)),
    *(("RTX 3090", 71), ("MI300X", 1307)),
)


class Speedometer:
    """Times one step after another. It costs no exchange of its own, and never waits for a GPU."""

    def __init__(self, config: Config, mesh: Mesh, flops_per_token: float) -> None:
        self.device, self.ranks, self.flops_per_token = (
            mesh.device,
            mesh.world.size,
            flops_per_token,
        )
        self.peak_tflops = config.profile.peak_tflops
        if (
            self.peak_tflops is None
            and mesh.device.type == "cuda"
            and config.precision.name != "fp32"
        ):
            self.peak_tflops = peak_tflops_of(torch.cuda.get_device_name(mesh.device))
        self.stopwatch = Stopwatch(mesh.device)
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def notes(self) -> dict[str, float]:
        """What the other ranks need to hear, once the backward pass is over."""
        seconds = self.stopwatch.read()
        busy = seconds["data"] + seconds["forward"] + seconds["backward"]
        return {"busy": busy, "memory": peak_memory_mib(self.device)}

    def metrics(self, tokens: int, notes: Mapping[str, Sequence[float]]) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        flops_per_s = self.flops_per_token * tokens / seconds
        row = {
            "step_s": seconds,
            "tokens_per_s": tokens / seconds,
            "peak_memory_mib": max(notes["memory"]),
            "flops_per_s": flops_per_s,
            "slowest_rank": notes["busy"].index(max(notes["busy"])),
            **{f"{phase}_s": round(spent, 6) for phase, spent in self.stopwatch.read().items()},
        }
        if self.peak_tflops is not None:
            row["mfu"] = flops_per_s / (self.ranks * self.peak_tflops * 1e12)
        self.stopwatch.reset()
        return {f"perf/{key}": value for key, value in row.items()}


def peak_tflops_of(device_name: str) -> float | None:
    words = f" {device_name.replace('-', ' ')} "
    return next((peak for name, peak in PEAK_TFLOPS if f" {name} " in words), None)
