"""Showing which rank holds what."""

import logging
import math

from runner.config import batches
from runner.config.schema import Config
from runner.parallel.model import Model

log = logging.getLogger(__name__)

RANKS_SHOWN = 16


def show_layout(config: Config, model: Model) -> None:
    """All ranks call it. The console shows the first ranks, and the logs hold all."""
    mesh, layout = model.mesh, config.parallel
    layers = " + ".join(
        " … ".join(dict.fromkeys([s.names[0], s.names[-1]])) for s in model.stages()
    )
    held = sum(math.prod(map(len, shard.placement.box)) for shard in model.shards)
    line = (
        f"tp {mesh.tp.rank}, pp {mesh.pp.rank}, dp {mesh.dp.rank}  {held:>13,} parameters  {layers}"
    )
    sizes = {shard.name: math.prod(shard.placement.shape) for shard in model.shards}
    ranks = mesh.host.all_gather_object((line, sizes if mesh.tp.rank == mesh.dp.rank == 0 else {}))
    total = sum({name: size for _, sizes in ranks for name, size in sizes.items()}.values())
    log.info(
        "%s with %s parameters on tp=%d × pp=%d × dp=%d (%s, %s), in micro-batches of %d",
        *(config.model.name, f"{total:,}", layout.tp, layout.pp, layout.dp),
        *(mesh.device.type, config.precision.name, batches.micro_batch(config)),
    )
    for rank, (line, _) in enumerate(ranks):
        log.log(logging.INFO if rank < RANKS_SHOWN else logging.DEBUG, "  rank %d: %s", rank, line)
