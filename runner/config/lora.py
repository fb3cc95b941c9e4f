"""The `model.lora.*` keys, and what a checkpoint of adapters records about their base."""

from typing import Literal

from runner.config.section import (
    COMMAND,
    FILLED_IN,
    FREE,
    INHERIT,
    LITERAL,
    MATCH,
    SOURCE,
    TRAINING,
    UNLESS_FINE_TUNING,
    AskedAndSaved,
    Fraction,
    Implies,
    Index,
    Inherits,
    Needs,
    PathText,
    Positive,
    Section,
    Values,
    key,
)

ADAPTS = Needs("model.lora.rank above 0", lambda c: c.model.lora.rank)

# Weights with adapters fix these keys. They aren't part of the architecture, as a base leaves
# them open.
ADAPTER_KEYS = ("model.lora.rank", "model.lora.alpha", "model.lora.targets")


def _has_adapters(both: AskedAndSaved) -> bool:
    return bool(both.saved.get("model.lora.rank"))


def _expression_of_base(both: AskedAndSaved, values: Values) -> Values:
    """If the base's path came from the environment, its expression follows the adapters."""
    saved = both.saved.get("from_environment", {})
    base = saved.get("model.lora.base") or saved.get("model.pretrained")
    if not (base and _has_adapters(both)):
        return {}
    return {"from_environment": values["from_environment"] | {"model.lora.base": base}}


FIXED_BY_ADAPTERS = Inherits(
    MATCH,
    _has_adapters,
    "{asked}, but the adapters in {stored} have {saved}; {fix}. To start from them with other "
    "adapters or none, merge them with task=export",
)
# The stored optimizer state is of other weights than new adapters.
NOT_ADDED_MIDWAY = Inherits(
    (MATCH, MATCH, FREE, FREE, INHERIT),
    conflict="{asked}, but {stored} was trained without adapters; to add some, start a new "
    "run_dir with checkpoint.load",
)
# For `model.pretrained`. The moved base is recognized by its fingerprint.
UNLESS_BASE_MOVED = Inherits(FREE, lambda c: _has_adapters(c) and c.asked["model.lora.base"])


class LoraConfig(Section):
    rank: Index = key(
        0, "The rank of the adapters; 0 is off", TRAINING, FIXED_BY_ADAPTERS, NOT_ADDED_MIDWAY
    )
    alpha: Positive = key(
        16.0, "An adapter's output is scaled by alpha / rank", TRAINING, ADAPTS, FIXED_BY_ADAPTERS
    )
    targets: list[str] = key(
        ["*"],
        "Globs over module names, such as *.query. The parallel linear layers that match get "
        "adapters",
        TRAINING,
        ADAPTS,
        FIXED_BY_ADAPTERS,
    )
    # Fine-tuning adds the new data's tokens to the stored ones itself.
    tokens: Literal["auto"] | list[Index] = key(
        "auto",
        "The ids whose rows in the embedding and the head are trained too. On conversations, auto "
        "is the chat template's special tokens",
        TRAINING,
        ADAPTS,
        Inherits(UNLESS_FINE_TUNING, _has_adapters),
        FILLED_IN,
    )
    dropout: Fraction = key(
        0.0,
        "Dropout on each adapter's input, with the same masks on any layout",
        TRAINING,
        ADAPTS,
        Inherits(INHERIT, _has_adapters),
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
        Implies(_expression_of_base),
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
    """A manifest's `base`: the keys that load the frozen weights, and their fingerprint.

    Without `pretrained` or `load`, they are the initial weights of `seed` and `init_std`.
    """

    fingerprint: str | None = None  # None until they have been read
    pretrained: str | None = None
    load: list[str] = []  # several are averaged
    weights: Literal["model", "ema"] = "model"
    seed: Index
    init_std: Positive
    adapter: MergedAdapter | None = None

    def __str__(self) -> str:
        place = self.pretrained or " and ".join(self.load)
        return place or f"the initial weights of seed={self.seed}"
