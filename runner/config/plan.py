"""The `plan.*` keys: the cluster to plan for. The defaults describe nodes of eight H100s."""

from typing import Annotated

from pydantic import Field

from runner.config.section import Count, Needs, Positive, Section, key
from runner.config.task import needs_task

MOST_DEVICES = 1 << 17
# The rest of a device is left for the CUDA context, NCCL and allocator fragmentation.
USABLE_MEMORY = 0.9

PLANS = needs_task("plan")


class PlanConfig(Section):
    devices: Annotated[int, Field(ge=1, le=MOST_DEVICES)] = key(
        8, "The number of ranks, up to 131,072. Every layout uses them all", PLANS
    )
    memory_gib: Positive = key(
        80.0,
        "The memory of one device. A layout must fit in 90% of it; the rest is for the CUDA "
        "context, NCCL and fragmentation. If it is set, a Slurm job is checked against it too",
        Needs("task=plan or launcher=slurm", lambda c: PLANS.is_met(c) or c.is_submitted),
    )
    devices_per_node: Count = key(8, "Devices in one node", PLANS)
    tflops: Positive | None = key(
        None,
        "What one device reaches on the model's layers. By default 500 in half precision, 200 "
        "with TF32 and 40 in fp32",
        PLANS,
    )
    node_gb_per_s: Positive = key(
        300.0, "What one device sends within a node, in gigabytes a second", PLANS
    )
    network_gb_per_s: Positive = key(
        40.0, "What one device sends between nodes, in gigabytes a second", PLANS
    )
    top: Count = key(10, "How many layouts to show", PLANS)
