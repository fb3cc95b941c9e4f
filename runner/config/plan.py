"""The `plan.*` keys: the cluster to plan for. The defaults describe nodes of eight H100s."""

from typing import Annotated

from pydantic import Field

from runner.config.section import Count, Positive, Section

MOST_DEVICES = 1 << 17


class PlanConfig(Section):
    devices: Annotated[int, Field(ge=1, le=MOST_DEVICES)] = 8
    memory_gib: Positive = 80
    devices_per_node: Count = 8
    tflops: Positive | None = None
    node_gb_per_s: Positive = 300
    network_gb_per_s: Positive = 40
    top: Count = 10
