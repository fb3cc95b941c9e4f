"""The `model.lora.*` keys, and what a checkpoint of adapters records about their base."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import SerializerFunctionWrapHandler, model_serializer

from runner.config.section import (
    COMMAND,
    LITERAL,
    SOURCE,
    TRAINING,
    Fraction,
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
    tokens: Literal["auto"] | list[Index] = key(
        "auto",
        "The ids whose rows in the embedding and the head are trained too. On conversations, auto "
        "is the chat template's special tokens",
        TRAINING,
        ADAPTS,
    )
    dropout: Fraction = key(
        0.0, "Dropout on each adapter's input, with the same masks on any layout", TRAINING, ADAPTS
    )
    adapter: PathText | None = key(
        None,
        "The folder or hub id of a PEFT adapter to start from. It sets the keys above and, unless "
        "you name a base, model.pretrained",
        LITERAL,
        SOURCE,
    )
    base: PathText | None = key(
        None,
        "Where the base of a checkpoint's or a PEFT folder's adapters is, if it has moved: a "
        "Hugging Face folder or id, or a checkpoint",
        LITERAL,
        COMMAND,
        ADAPTS,
    )

    @property
    def token_ids(self) -> list[int]:
        """`tokens` in ascending order. `prepare_job` replaces auto, which until then is none."""
        return [] if self.tokens == "auto" else sorted(set(self.tokens))


class MergedAdapter(Section):
    """A PEFT adapter that is merged into a base as that is read."""

    path: str
    digest: str  # of its files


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
    adapter: MergedAdapter | None = None

    def format_version(self, config: Mapping[str, Any]) -> int:
        """The oldest checkpoint format that can describe this base, and adapters of `config`."""
        has_tokens = config.get("model.lora.tokens") not in (None, "auto", [])
        return 4 if self.adapter or has_tokens else 3

    @model_serializer(mode="wrap")
    def _as_format_3_if_possible(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: v for name, v in serialize(self).items() if name != "adapter" or self.adapter}

    def __str__(self) -> str:
        place = self.pretrained or " and ".join(self.load)
        return place or f"the initial weights of seed={self.seed}"
