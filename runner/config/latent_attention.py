"""The `model.latent.*` keys."""

from runner.config.section import Needs, Section

HAS_LATENT = Needs("model=deepseek_v3", lambda c: c.model.name == "deepseek_v3" or c.model.provider)


class LatentConfig(Section):
    pass
