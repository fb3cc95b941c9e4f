"""Running a copy of a user's layer on a short batch, in fp32.

The copy has random weights, as a layer's own may start at zero and hide what it does.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from runner.config.schema import Config
from runner.nn.batch import IGNORE, Batch
from runner.nn.context import select_tokens
from runner.pipeline.objective import Head, Objective
from runner.pipeline.stage import Activations

TOLERANCE = 1e-3  # relative to the largest value

Call = Callable[[Activations, Batch], Activations]


def short_batch(example: Batch, length: int, config: Config, generator: torch.Generator) -> Batch:
    """`example`, cut or repeated to a whole sequence of `length`, with random ids and labels."""
    device = example.inputs.device
    first = torch.arange(length, device=device) % example.inputs.size(1)
    fields = select_tokens(example, first).with_fields(mask=None, positions=first[None]).fields
    if "tokens" in fields:
        shape = (2, *fields["tokens"].shape)
        tokens, labels = torch.randint(config.model.vocabulary, shape, generator=generator)
        labels[:, 1::5] = IGNORE
        fields |= {"tokens": tokens.to(device), "labels": labels.to(device)}
    return Batch(fields)


def random_weights(
    layer: nn.Module, device: torch.device, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each matrix is a strided view of one short vector, so even a large layer takes no memory."""
    weights = {}
    for name, parameter in layer.named_parameters():
        shape, values = parameter.shape, torch.rand(sum(parameter.shape) + 1, generator=generator)
        values = (values - 0.5) * math.sqrt(12 / shape[-1]) if len(shape) > 1 else values + 0.5
        weights[name] = values.to(device).as_strided(shape, [1] * len(shape))
    return weights


def with_weights(layer: nn.Module, weights: Mapping[str, Tensor], device: torch.device) -> Call:
    """`layer` as a function that uses `weights`, and leaves its input alone."""
    state = {name: buffer.to(device) for name, buffer in layer.named_buffers()} | dict(weights)

    def call(x: Activations, batch: Batch) -> Activations:
        given = x.clone() if isinstance(x, Tensor) else tuple(t.clone() for t in x)
        return cast(Activations, functional_call(layer, state, (given, batch)))

    return call


def with_loss(head: Call, objective: Objective) -> Call:
    """The last layer, and the loss that it is trained on."""

    def call(x: Activations, batch: Batch) -> Tensor:
        return objective.loss(cast(Head, functools.partial(head, x)), batch, training=True)

    return call


def is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = found.float(), expected.float()
    allowed = TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
