"""The `model.moe.*` keys."""

from collections.abc import Collection
from typing import Literal

from runner.config.section import (
    DERIVED,
    INHERIT,
    TRAINING,
    Count,
    Index,
    Inherits,
    Needs,
    NonNegative,
    Section,
    key,
)

ROUTED = Needs("model.moe.experts above 0", lambda c: c.model.moe.experts or c.model.provider)
SEVERAL = Needs("model.moe.top_k above 1", lambda c: c.model.moe.top_k > 1)
BY_LOSS = Needs("model.moe.balance=loss or both", lambda c: c.model.moe.balance != "bias")
BY_BIAS = Needs("model.moe.balance=bias or both", lambda c: c.model.moe.balance != "loss")
UNFROZEN = Needs(
    "a router that trains, and model.lora.rank freezes it", lambda c: not c.model.lora.rank
)


class MoeConfig(Section):
    experts: Index = key(0, "Routed experts in each layer; 0 is a dense model")
    top_k: Count = key(2, "Experts that each token is routed to", ROUTED)
    normalize: bool = key(
        True, "Rescale the weights of a token's experts so that they sum to 1", SEVERAL, ROUTED
    )
    shared_experts: Index = key(0, "Further experts that every token passes through", ROUTED)
    ffn_hidden: Count | None = key(
        None, "The width of one expert. By default model.ffn_hidden", ROUTED, DERIVED
    )
    dense_layers: Index | list[Index] = key(
        0, "How many of the first layers keep a plain MLP, or a list of their indices", ROUTED
    )
    balance: Literal["loss", "bias", "both"] = key(
        "loss",
        "What evens out the experts' load: an auxiliary loss, a bias on the router's choice as in "
        "DeepSeek-V3, or both",
        ROUTED,
    )
    # An export writes it into the model's own config, from which it is imported again.
    balance_weight: NonNegative = key(
        0.01, "The weight of the load-balancing loss", TRAINING, BY_LOSS, ROUTED, Inherits(INHERIT)
    )
    bias_rate: NonNegative = key(
        0.001, "By how much each step moves an expert's bias", TRAINING, BY_BIAS, ROUTED, UNFROZEN
    )

    @property
    def dense_indices(self) -> Collection[int]:
        dense = self.dense_layers
        return range(dense) if isinstance(dense, int) else set(dense)

    @property
    def normalizes(self) -> bool:
        """A lone weight would become 1, and the router couldn't learn."""
        return self.normalize and self.top_k > 1
