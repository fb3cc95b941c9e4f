"""Showing which rank holds what."""

import logging
import math

from runner.config import batches
from runner.config.schema import Config
from runner.pipeline.model import Model

log = logging.getLogger(__name__)

RANKS_SHOWN = 16


def show_layout(config: Config, model: Model) -> None:
    """All ranks call it. The console shows the first ranks, and the logs hold all."""
    mesh, layout = model.mesh, config.parallel
    layers = " + ".join(
        " … ".join(dict.fromkeys([s.names[0], s.names[-1]])) for s in model.stages()
    )
    held = sum(math.prod(map(len, shard.placement.box)) for shard in model.shards)
    place = ", ".join(f"{axis} {layout.coordinate(mesh.rank, axis)}" for axis in layout.grid)
    line = f"{place}  {held:>13,} parameters  {layers}"
    sizes = {shard.name: math.prod(shard.placement.shape) for shard in model.shards}
    is_first_copy = mesh.tp.rank == mesh.replicas.rank == 0
    ranks = mesh.host.all_gather_object((line, sizes if is_first_copy else {}))
    total = sum({name: size for _, sizes in ranks for name, size in sizes.items()}.values())
    grid = " × ".join(f"{axis}={size}" for axis, size in layout.grid.items())
    log.info(
        "%s with %s parameters on %s (%s, %s), %s, in micro-batches of %d",
        *(config.model.name, f"{total:,}", grid),
        *(mesh.device.type, config.precision.name),
        *("compiled" if config.train.compile else "not compiled", batches.micro_batch(config)),
    )
    for rank, (line, _) in enumerate(ranks):
        log.log(logging.INFO if rank < RANKS_SHOWN else logging.DEBUG, "  rank %d: %s", rank, line)
