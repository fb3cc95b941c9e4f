"""Adding each adapter's product to its weight, as the weight is read."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.checkpoint.loading import Weights
from runner.checkpoint.tensors import TensorSlice
from runner.distributed.placement import whole, within
from runner.errors import InputError
from runner.lora.layers import AdaptableLinear, TokenTable


class MergedWeights:
    """`trained` has the whole adapters of `layers`, and any buffers that replace the base's."""

    def __init__(
        self, base: Weights, layers: Mapping[str, nn.Module], trained: Mapping[str, Tensor]
    ) -> None:
        self.base, self.trained = base, trained
        paths: dict[Tensor, list[str]] = defaultdict(list)  # the first is the tensor's name
        for name, layer in layers.items():
            for path, tensor in layer.named_parameters(name, remove_duplicate=False):
                paths[tensor].append(path)
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        self.rows: dict[str, tuple[Tensor, Tensor]] = {}  # token ids, and what their rows gain
        for module in nn.ModuleList(layers.values()).modules():
            if isinstance(module, TokenTable) and module.trained_tokens:
                offsets = trained[paths[module.lora_tokens][0]]
                self.rows[paths[module.weight][0]] = torch.tensor(module.trained_tokens), offsets
            if isinstance(module, AdaptableLinear) and module.adapter_scale is not None:
                name, *others = paths[module.weight]
                if others:
                    raise InputError(
                        f"{name} and {others[0]} are one weight, so an adapter on one of them "
                        "can't be merged"
                    )
                a, b = (trained[paths[factor][0]] for factor in (module.lora_A, module.lora_B))
                self.factors[name] = a, b * module.adapter_scale

    def read(self, name: str, part: TensorSlice) -> None:
        index = within(part.box, whole(part.shape))
        if name in self.trained:
            part.values.copy_(self.trained[name][index])
            return
        self.base.read(name, part)
        if name in self.factors:
            (a, b), (rows, columns) = self.factors[name], index
            part.values.add_((b[rows] @ a[:, columns]).to(part.values.device))
        if name in self.rows:
            (ids, offsets), (rows, columns) = self.rows[name], index
            own = (ids >= rows.start) & (ids < rows.stop)
            part.values[ids[own] - rows.start] += offsets[own, columns].to(part.values.device)
