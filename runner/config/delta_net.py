"""The `model.delta_net.*` keys."""

from runner.config.section import Needs, Section

HAS_DELTA_NET = Needs("model=qwen3_5", lambda c: c.model.name == "qwen3_5" or c.model.provider)


class DeltaNetConfig(Section):
    pass
