"""What surrounds each layer's forward pass under `train.exact`."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn

from runner.parallel.batch import Batch
from runner.parallel.exact.guard import RegionGuard
from runner.parallel.exact.uses import held_parameters, separate_use, shared_parameters, substituted
from runner.parallel.mesh import Mesh


class ExactLayers:
    """For the `layers` of one stage."""

    def __init__(self, layers: Iterable[nn.Module], mesh: Mesh) -> None:
        self.shared, self.mesh = shared_parameters(layers), mesh

    @contextlib.contextmanager
    def around(self, layer_name: str, layer: nn.Module, batch: Batch) -> Iterator[None]:
        is_guarded = self.mesh.tp_slices > 1 and batch.cache is None  # samples aren't metrics
        held = held_parameters([layer]) if self.shared else []
        with (
            substituted([(m, name, separate_use(p)) for m, name, p in held if p in self.shared]),
            RegionGuard(layer_name, self.mesh) if is_guarded else contextlib.nullcontext(),
        ):
            yield
