"""The `model.latent.*` keys, and the sizes that follow from them."""

from typing import TYPE_CHECKING, NamedTuple

from runner.config.section import DERIVED, Count, Needs, Section, key

if TYPE_CHECKING:
    from runner.config.model import ModelConfig

HAS_LATENT = Needs("model=deepseek_v3", lambda c: c.model.family.latent or c.model.provider)
NO_LATENT = Needs("a family without latent attention", lambda c: not c.model.family.latent)


class LatentConfig(Section):
    kv_rank: Count | None = key(
        None,
        "The width of the latent from which all heads' keys and values are made. By default "
        "hidden / 4",
        DERIVED,
    )
    query_rank: Count | None = key(
        None, "The width of a latent for the queries. Without one they come from a single matrix"
    )
    value_size: Count | None = key(
        None, "Features in a head's value. By default those of a key that aren't rotated", DERIVED
    )


class LatentSizes(NamedTuple):
    """The widths of latent attention, with DeepSeek-V3's in the comments."""

    rank: int  # of the keys' and values' latent: 512
    plain: int  # a head's features of a query or a key that aren't rotated: 128
    rotary: int  # and those that are: 64
    value: int  # 128

    @classmethod
    def of(cls, model: "ModelConfig") -> "LatentSizes":
        rank = model.latent.kv_rank or -(-model.hidden // 4)
        plain = model.head_width - model.rotary_width
        return cls(rank, plain, model.rotary_width, model.latent.value_size or plain)
