"""The `plan.*` keys."""

from runner.config.section import Count, Positive, Section


class PlanConfig(Section):
    devices: Count = 8
    memory_gib: Positive = 80
