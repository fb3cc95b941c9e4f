"""The `generate.*` and `serve.*` keys."""

from typing import Literal

from runner.config.section import Count, Index, Positive, Section


class GenerateConfig(Section):
    mode: Literal["prompt", "file", "unconditional", "interactive", "knowledge", "response"] = (
        "prompt"
    )
    prompt: str | None = None
    max_tokens: Count = 64
    temperature: Positive = 1.0


class ServeConfig(Section):
    host: str = "127.0.0.1"
    port: Index = 5000
