"""What surrounds each layer's forward pass under `train.exact`."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.exact.guard import RegionGuard
from runner.exact.slices import standalone, with_standalone_gradient
from runner.exact.uses import held_parameters, separate_use, shared_parameters, substituted
from runner.nn.batch import Batch


class ExactLayers:
    """For the `layers` of one stage."""

    def __init__(self, layers: Mapping[str, nn.Module], mesh: Mesh) -> None:
        self.shared, self.mesh = shared_parameters(layers.values()), mesh
        self._buffers = {name: _persistent_buffers(layer) for name, layer in layers.items()}

    @contextlib.contextmanager
    def around(self, layer_name: str, layer: nn.Module, batch: Batch) -> Iterator[None]:
        is_guarded = self.mesh.tp_slices > 1 and batch.cache is None  # samples aren't metrics
        held = held_parameters([layer]) if self.shared else []
        paths = self._buffers[layer_name] if layer.training else []
        before = {path: ((buffer := layer.get_buffer(path)), buffer._version) for path in paths}
        with (
            substituted([(m, name, separate_use(p)) for m, name, p in held if p in self.shared]),
            RegionGuard(layer_name, self.mesh) if is_guarded else contextlib.nullcontext(),
        ):
            yield
        for path, (buffer, version) in before.items():
            if layer.get_buffer(path) is not buffer or buffer._version != version:
                raise InputError(
                    f"train.exact: layer {layer_name} changes its buffer {path} in the forward "
                    "pass, as a BatchNorm does, so its value would depend on parallel.dp. Use a "
                    "layer without running statistics, such as a LayerNorm or a GroupNorm"
                )

    @staticmethod
    def as_if_sent(x: Tensor) -> Tensor:
        """A layer's output, laid out in memory as between pipeline stages, and its gradient too."""
        return with_standalone_gradient(standalone(x)) if x.requires_grad else standalone(x)


def _persistent_buffers(layer: nn.Module) -> list[str]:
    saved = layer.state_dict(keep_vars=True)
    return [path for path, _ in layer.named_buffers() if path in saved]
