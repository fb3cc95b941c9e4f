"""How fast the planned cluster computes and communicates."""

import numpy as np

from runner.config.plan import USABLE_MEMORY
from runner.config.schema import Config
from runner.tools.plan.model_profile import Numbers

# About what an H100 reaches on a transformer's layers.
TFLOPS = {"fp32": 40, "tf32": 200, "bf16": 500, "fp16": 500}
# A micro-batch's fixed cost (reading weights, accumulating gradients), in tokens' worth of compute.
OVERHEAD_TOKENS = 512
LATENCY_S = 20e-6  # of each blocking collective or p2p transfer
# The largest fraction of the data-parallel communication that overlaps with compute.
OVERLAP = 0.75
GIB = 1 << 30
AXES = ("tp", "pp", "dp", "ep", "cp")  # the order of the rows in arrays of traffic


def usable_bytes(config: Config) -> float:
    return config.plan.memory_gib * GIB * USABLE_MEMORY


def tflops(config: Config) -> float:
    name = config.precision.name
    return (
        config.plan.tflops or TFLOPS["tf32" if name == "fp32" and config.precision.tf32 else name]
    )


def bytes_per_second(config: Config) -> Numbers:
    """For the group of each of `AXES`. One that leaves a node goes at the network's speed."""
    plan, layout = config.plan, config.parallel
    spans = np.array([layout.stride(axis) * layout.size(axis) for axis in AXES])
    inside = (plan.devices_per_node % spans == 0) | (plan.devices <= plan.devices_per_node)
    return 1e9 * np.where(inside, plan.node_gb_per_s, plan.network_gb_per_s)


def waiting(sending: Numbers, computing: Numbers) -> Numbers:
    """Exposed communication time per rank. `sending` is in seconds, [`AXES`, ranks]."""
    dp = sending[AXES.index("dp")]
    lost: Numbers = sending.sum(0) - np.minimum(OVERLAP * dp, computing)
    return lost
