"""The `model.latent.*` keys, and the sizes that follow from them."""

from typing import NamedTuple

from runner.config.section import DERIVED, Count, Needs, Section, key

HAS_LATENT = Needs("model=deepseek_v3", lambda c: c.model.has_latent or c.model.provider)
NO_LATENT = Needs("a family without latent attention", lambda c: not c.model.has_latent)


class LatentSizes(NamedTuple):
    """The widths of latent attention, with DeepSeek-V3's in the comments."""

    rank: int  # of the keys' and values' latent: 512
    plain: int  # a head's features of a query or a key that aren't rotated: 128
    rotary: int  # and those that are: 64
    value: int  # 128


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

    def sizes(self, hidden: int, head: int, rotary: int) -> LatentSizes:
        plain = head - rotary
        return LatentSizes(self.kv_rank or -(-hidden // 4), plain, rotary, self.value_size or plain)
