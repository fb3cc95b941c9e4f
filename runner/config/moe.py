"""The `model.moe.*` keys."""

from collections.abc import Collection, Iterator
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
    Positive,
    Section,
    key,
)

ROUTED = Needs("model.moe.experts above 0", lambda c: c.model.moe.experts or c.model.provider)
SEVERAL = Needs("model.moe.top_k above 1", lambda c: c.model.moe.top_k > 1)
GROUPED = Needs("model.moe.groups above 1", lambda c: c.model.moe.groups > 1)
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
    scoring: Literal["softmax", "sigmoid"] = key(
        "softmax", "What turns the router's logits into the experts' weights", ROUTED
    )
    scale: Positive = key(
        1.0, "What the weights are then multiplied by. DeepSeek-V3 has 2.5", ROUTED
    )
    groups: Count = key(
        1, "Equal groups of consecutive experts, each ranked by the sum of its two best", ROUTED
    )
    top_groups: Count = key(1, "Groups that a token's experts may come from", GROUPED, ROUTED)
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


def group_problems(moe: MoeConfig) -> Iterator[str]:
    if moe.groups == 1:
        return
    size, remainder = divmod(moe.experts, moe.groups)
    if remainder or size < 2:
        yield (
            f"model.moe.groups={moe.groups} must divide model.moe.experts={moe.experts} into "
            f"groups of at least 2; try model.moe.experts={max(size, 2) * moe.groups}"
        )
    elif moe.top_groups > moe.groups:
        yield (
            f"model.moe.top_groups={moe.top_groups} is more than model.moe.groups={moe.groups}; "
            f"try model.moe.top_groups={moe.groups}"
        )
    elif moe.top_groups * size < moe.top_k <= moe.experts:
        yield (
            f"model.moe.top_groups={moe.top_groups} leaves {moe.top_groups * size} experts for "
            f"model.moe.top_k={moe.top_k}; try model.moe.top_groups={-(-moe.top_k // size)}"
        )
