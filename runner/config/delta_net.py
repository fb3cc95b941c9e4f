"""The `model.delta_net.*` keys."""

from typing import Annotated, NamedTuple

from pydantic import Field

from runner.config.section import DERIVED, Count, Needs, Section, key

HAS_DELTA_NET = Needs("model=qwen3_5", lambda c: c.model.family.delta_net or c.model.provider)


class DeltaNetSizes(NamedTuple):
    """The keys of these names, with their defaults filled in."""

    heads: int
    key_heads: int
    head_size: int
    key_size: int

    @property
    def keys(self) -> int:
        """The features of all key heads together. The queries have as many."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.head_size


class DeltaNetConfig(Section):
    pattern: Annotated[str, Field(pattern="^[DF]+$")] = key(
        "DDDF", "A letter a layer, repeated: D has a delta net, and F has full attention"
    )
    heads: Count | None = key(
        None, "Value heads, each with a state of its own. By default model.heads", DERIVED
    )
    key_heads: Count | None = key(
        None, "Heads of queries and keys. By default model.delta_net.heads", DERIVED
    )
    head_size: Count | None = key(
        None, "Features in a value head. By default model.head_size", DERIVED
    )
    key_size: Count | None = key(
        None, "Features in a query or key head. By default model.delta_net.head_size", DERIVED
    )
    conv_width: Annotated[int, Field(ge=1, le=64)] = key(
        4, "The tokens that the causal convolution sees, its own included"
    )

    def is_in_layer(self, index: int) -> bool:
        return self.pattern[index % len(self.pattern)] == "D"

    def sizes(self, attention_heads: int, attention_head_size: int) -> DeltaNetSizes:
        heads, size = self.heads or attention_heads, self.head_size or attention_head_size
        return DeltaNetSizes(heads, self.key_heads or heads, size, self.key_size or size)
