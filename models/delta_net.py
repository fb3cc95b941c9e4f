"""The gated delta net of Qwen3.5: a mixer with a state of a fixed size, split by heads over tp.

    x                    [batch, sequence, hidden]
    query, key, value    projected, and then each through a short causal convolution
    beta, time_step      a number a head: how much a token writes, and how far the state decays
    the delta rule       see `kernels/delta_rule.py`
    norm, output_gate    an RMSNorm over each head, times the SiLU of a further projection
    out                  [batch, sequence, hidden], summed over tp

At a document's first token the state decays to nothing, and the convolutions see zeros before it.
The decoding cache holds each convolution's last inputs, and the state.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import ModelConfig
from runner.distributed.initial import Initial, LogOfUniform
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.errors import InputError
from runner.kernels.causal_convolution import causal_convolution
from runner.kernels.delta_rule import FORGET, delta_rule, delta_step_
from runner.kernels.fla import Rule, fla_delta_rule, fla_works
from runner.kernels.host import to_device
from runner.kernels.norms import rms_norm
from runner.models.mlp import ACTIVATIONS, column_linear, row_linear
from runner.nn.batch import Batch
from runner.nn.cache import Tensors
from runner.nn.layer import Layer, Parallelism, weight_count
from runner.nn.layers import project


class DeltaNet(Layer):
    unsupported: Mapping[Parallelism, str] = MappingProxyType(
        {"cp": "each token of a delta net needs the state that all earlier tokens have left"}
    )

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.sizes = sizes = config.delta_net.sizes(config.heads, config.head_width)
        self.query = column_linear(sizes.keys, config, mesh)
        self.key = column_linear(sizes.keys, config, mesh)
        self.value = column_linear(sizes.values, config, mesh)
        self.output_gate = column_linear(sizes.values, config, mesh)
        self.beta = column_linear(sizes.heads, config, mesh)
        self.time_step = column_linear(sizes.heads, config, mesh)
        self.out = row_linear(sizes.values, config, mesh)
        self.query_conv = ShortConvolution(sizes.keys, config, mesh)
        self.key_conv = ShortConvolution(sizes.keys, config, mesh)
        self.value_conv = ShortConvolution(sizes.values, config, mesh)
        self.decay = Decay(sizes.heads, mesh)
        self.norm = GatedNorm(sizes.head_size, config)
        # Under `train.exact`, no bit may depend on what is installed.
        may_use_fla = mesh.device.type == "cuda" and not mesh.numerics.layout_invariant
        heads = sizes.key_heads // mesh.tp.size, sizes.heads // mesh.tp.size
        head_sizes = sizes.key_size, sizes.head_size
        self._uses_fla = may_use_fla and fla_works(mesh.device, heads, head_sizes)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        layers = self.query, self.key, self.value, self.output_gate, self.beta, self.time_step
        sizes = (*[self.sizes.key_size] * 2, *[self.sizes.head_size] * 2, 1, 1)
        heads = [
            torch.unflatten(y, -1, (-1, size)).transpose(1, 2)
            for y, size in zip(project(x, *layers), sizes, strict=True)
        ]
        if (cache := batch.cache) is not None:
            mixed = cache.recur(self, lambda kept: self._decode(heads, kept, cache.lengths))
        else:
            owners = *self._convolutions, self.decay, self.norm
            starts = _document_starts(batch)
            mixed = self.mesh.numerics.map_slices(self._mix, starts, *heads, owners=owners)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def cost(self, length: int) -> float:
        """A token reads the state by its key and by its query, and writes to it."""
        return weight_count(self) + 3 * self.sizes.key_size * self.sizes.values

    @property
    def _convolutions(self) -> tuple["ShortConvolution", ...]:
        return self.query_conv, self.key_conv, self.value_conv

    def _rule(self, value: Tensor) -> Rule:
        """The matmuls of `flash-linear-attention` would round fp32 to TF32."""
        return fla_delta_rule if self._uses_fla and value.itemsize == 2 else delta_rule

    def _mix(self, starts: Tensor | None, *heads: Tensor) -> Tensor:
        """`heads` are the six projections. They and the result are [batch, heads, sequence, _]."""
        *inputs, gate, beta, time_step = (x.transpose(1, 2) for x in heads)
        log_decay, documents = self.decay(time_step[..., 0]), None
        if starts is not None:
            log_decay = log_decay.masked_fill(starts[..., None], FORGET)
            documents = starts.cumsum(1)
        pairs = zip(self._convolutions, inputs, strict=True)
        query, key, value = (convolution(x, documents) for convolution, x in pairs)
        mixed, _ = self._rule(value)(query, key, value, log_decay, beta[..., 0])
        return self.norm(mixed, gate).transpose(1, 2)

    def _decode(
        self, heads: Sequence[Tensor], kept: Tensors | None, lengths: list[int]
    ) -> tuple[Tensor, Tensors]:
        """`_mix` of tokens that follow what the cache has `kept`, and what it is to keep now."""
        *inputs, gate, beta, time_step = (x.transpose(1, 2) for x in heads)
        log_decay, beta, ends = self.decay(time_step[..., 0]), beta[..., 0], None
        if min(lengths) < (new := gate.size(1)):  # padding neither writes nor decays
            ends = to_device(lengths, gate.device)[:, None]
            is_padding = (torch.arange(new, device=gate.device) >= ends)[..., None]
            log_decay = log_decay.masked_fill(is_padding, 0)
            beta = beta.masked_fill(is_padding, -torch.inf)
        *earlier, state = kept or (None,) * 4
        triples = zip(self._convolutions, inputs, earlier, strict=True)
        (query, key, value), latest = zip(
            *(convolution.after(before, x, ends) for convolution, x, before in triples), strict=True
        )
        if state is not None and new == 1:
            mixed = delta_step_(query, key, value, log_decay, beta, state)
        else:
            mixed, state = self._rule(value)(query, key, value, log_decay, beta, state=state)
        return self.norm(mixed, gate).transpose(1, 2), (*latest, state)


class ShortConvolution(nn.Module):
    """Mixes each feature of [batch, sequence, heads, head] over a few tokens, and activates it."""

    def __init__(self, features: int, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.width, self.activation = config.delta_net.conv_width, ACTIVATIONS[config.activation]
        initial = Initial(std=config.init_std)
        self.weight = parameter(features, 1, self.width, initial=initial, split=(0, mesh.tp))

    def forward(self, x: Tensor, documents: Tensor | None = None) -> Tensor:
        return self.activation(causal_convolution(x.flatten(2), self.weight, documents)).view_as(x)

    def after(
        self, earlier: Tensor | None, x: Tensor, ends: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output for `x` after the `earlier` inputs, and the inputs before each row's end."""
        kept = self.width - 1
        if earlier is None:
            earlier = x.new_zeros(len(x), kept, *x.shape[2:])
        both = torch.cat([earlier, x], 1)
        latest = both[:, x.size(1) :]
        if ends is not None:
            places = ends + torch.arange(kept, device=x.device)
            latest = both.gather(1, places[..., None, None].expand_as(latest))
        return self(both)[:, kept:], latest


class Decay(nn.Module):
    """The logarithm of each head's decay, in fp32. As in Mamba, it is -A times a time step."""

    def __init__(self, heads: int, mesh: Mesh) -> None:
        super().__init__()
        self.A_log = parameter(heads, initial=LogOfUniform(low=0.01, high=16), split=(0, mesh.tp))
        self.dt_bias = parameter(heads, initial=Initial(1.0), split=(0, mesh.tp))

    def forward(self, time_step: Tensor) -> Tensor:
        return -self.A_log.exp() * F.softplus(time_step.float() + self.dt_bias)


class GatedNorm(nn.Module):
    """The heads of all tp ranks share its gain, which is never zero-centered."""

    __call__: Callable[..., Tensor]

    def __init__(self, features: int, config: ModelConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = parameter(features, initial=Initial(1.0), partial=True)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps) * F.silu(gate)


def _document_starts(batch: Batch) -> Tensor | None:
    """[batch, sequence], true where a token's document isn't that of the token before."""
    if "mask" in batch.fields:
        raise InputError(
            "a delta net has no scores that the batch's `mask` could hide; keep records apart with "
            "the field `documents`"
        )
    if (ids := batch.fields.get("documents")) is None:
        return None
    return F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))
