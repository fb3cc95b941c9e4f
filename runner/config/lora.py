"""The `model.lora.*` keys, and what a checkpoint of adapters records about their base."""

from typing import Literal

from runner.config.section import (
    LAUNCH,
    LITERAL,
    SOURCE,
    TRAINING,
    Index,
    Needs,
    PathText,
    Positive,
    Section,
    key,
)

ADAPTS = Needs("model.lora.rank above 0", lambda c: c.model.lora.rank)

# Weights with adapters fix these keys. They aren't part of the architecture, as a base leaves
# them open.
ADAPTER_KEYS = ("model.lora.rank", "model.lora.alpha", "model.lora.targets")


class LoraConfig(Section):
    rank: Index = key(0, "The rank of the adapters; 0 is off", TRAINING)
    alpha: Positive = key(16.0, "An adapter's output is scaled by alpha / rank", TRAINING, ADAPTS)
    targets: list[str] = key(
        ["*"],
        "Globs over module names, such as *.query. The parallel linear layers that match get "
        "adapters",
        TRAINING,
        ADAPTS,
    )
    adapter: PathText | None = key(
        None,
        "The folder of a PEFT adapter to start from. It sets the three keys above and, unless you "
        "name a base, model.pretrained",
        LITERAL,
        SOURCE,
    )
    base: PathText | None = key(
        None,
        "Where the base of a checkpoint's adapters is, if it has moved: a Hugging Face folder or "
        "id, or a checkpoint",
        LITERAL,
        LAUNCH,
        ADAPTS,
    )


class BaseRecord(Section):
    """The frozen weights under some adapters: the keys that load them, and their fingerprint.

    Without `pretrained` or `load`, they are the initial weights of `seed` and `init_std`.
    """

    fingerprint: str | None = None  # None until they have been read
    pretrained: str | None = None
    load: list[str] = []  # several are averaged
    weights: Literal["model", "ema"] = "model"
    seed: Index
    init_std: Positive

    def __str__(self) -> str:
        place = self.pretrained or " and ".join(self.load)
        return place or f"the initial weights of seed={self.seed}"
