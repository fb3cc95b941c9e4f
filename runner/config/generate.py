"""The `generate.*` and `serve.*` keys. `docs/generation.md` and `docs/serving.md` explain them."""

from typing import Annotated, Literal

from pydantic import Field

from runner.config.section import Count, Index, NonNegative, Place, Section

Mode = Literal["prompt", "file", "unconditional", "interactive", "knowledge", "response"]


class GenerateConfig(Section):
    mode: Mode = "prompt"
    prompt: str | None = None
    input: Place | None = None
    output: Place | None = None
    examples: Place | None = None
    num_examples: Index = 10
    num_samples: Count = 1
    max_tokens: Count = 64
    temperature: NonNegative = 1.0
    top_k: Index = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    stop: list[Annotated[str, Field(min_length=1)]] = []
    logprobs: bool = False
    batch_size: Count = 32
    cache_tokens: Count = 32768
    during_training: list[str] = []


class ServeConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 5000
    max_body_bytes: Count = 1 << 20
    max_prompts: Count = 128
    max_tokens: Count = 1024
    max_request_tokens: Count = 131072
    max_queue: Count = 256
    grace_s: NonNegative = 3
