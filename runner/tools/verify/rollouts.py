"""Training the layout on the completions that the one process drew.

Rounding can tip a near-tie between two tokens, after which a completion has nothing in common with
the other. So the layout's own are only counted against them.
"""

import logging
from collections.abc import Iterator, Sequence

from runner.data.sample import Samples, SharedSamples
from runner.distributed.mesh import Mesh

log = logging.getLogger(__name__)

# The share of completions that may differ, as a multiple of the tolerance. It is 10% in fp32, and
# sets no limit in half precision.
SHARE_PER_TOLERANCE = 1e3


class RolloutFollower:
    def __init__(self, mesh: Mesh, recorded: Sequence[Samples]) -> None:
        self.mesh, self.recorded = mesh, iter(recorded)
        self.differ: list[bool] = []  # for each completion of this rank

    def replaced(self, drawn: Samples) -> Samples:
        assert isinstance(drawn, SharedSamples)
        whole, own = next(self.recorded, None), drawn.cut.share(self.mesh.dp.rank)
        if whole is None:  # the two have skipped different steps
            return drawn
        self.differ += (whole["tokens"][own] != drawn["tokens"]).any(1).tolist()
        return SharedSamples({name: array[own] for name, array in whole.items()}, drawn.cut)

    def problems(self, tolerance: float) -> Iterator[str]:
        """All ranks must call it."""
        if differ := self.mesh.host.all_gather_items(self.differ * self.mesh.is_loss_rank):
            counts = f"{sum(differ)} of {len(differ)}"
            log.info("  %-14s %s differ", "completions", counts)
            if sum(differ) > SHARE_PER_TOLERANCE * tolerance * len(differ):
                yield f"{counts} completions were drawn differently"
