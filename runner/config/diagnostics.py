"""The `diagnostics.*` keys."""

from runner.config.section import Count, Section, key


class DiagnosticsConfig(Section):
    every: Count | None = key(
        None,
        "Steps between logging each layer's gradient, weight, update and activation norms under "
        "layers/",
    )
