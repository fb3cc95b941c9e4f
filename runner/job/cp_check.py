"""Finding out whether a user's own layers can run under context parallelism.

Outside attention, a cp rank sees only its own tokens. So a copy of each layer runs on a short
sequence, whole and in parts, with attention replaced by a function of each position alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.assembly import describe
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.job.probing import (
    Call,
    is_close,
    random_weights,
    short_batch,
    with_loss,
    with_weights,
)
from runner.models.attention import Attention
from runner.nn.batch import Batch
from runner.nn.context import select_tokens
from runner.pipeline.objective import objective_of
from runner.pipeline.stage import Activations

PROBE_TOKENS = 61  # a prime, so that no other dimension is mistaken for the sequence


@torch.no_grad()
def check_cp_split(config: Config, example: Batch) -> None:
    """Raise if a layer, or `model.loss`, gives other results on parts of a sequence."""
    mesh = Mesh(ParallelConfig(), device=example.inputs.device)
    layers, objective = describe(config, mesh), objective_of(config, mesh)
    generator = torch.Generator().manual_seed(0)
    batch = short_batch(example, PROBE_TOKENS, config, generator)
    x: Activations = batch.inputs
    for index, (name, layer) in enumerate(layers.items()):
        call = with_weights(layer, random_weights(layer, mesh.device, generator), mesh.device)
        if index == len(layers) - 1 and "tokens" in batch.fields:
            name += f" with model.loss={config.model.loss}" if config.model.loss else ""
            call = with_loss(call, objective)
        try:
            _set_up(layer, call, x, batch)
            x, problem = _compare(call, x, batch)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            first_line = str(error).partition("\n")[0]
            problem = f"fails on a part of a sequence ({first_line})"
        if problem:
            raise InputError(
                f"parallel.cp={config.parallel.cp} gives each rank only some of a sequence's "
                f"tokens, but the layer {name} {problem}. It mixes positions outside "
                "api.Attention, or doesn't take them from batch.positions; change that, or try "
                "parallel.cp=1"
            )


def _set_up(layer: nn.Module, call: Call, x: Activations, batch: Batch) -> None:
    """Make attention position-wise. A user's modules train, unless that makes them random."""
    for module in layer.modules():
        module.training = not type(module).__module__.startswith(("runner.", nn.Dropout.__module__))
        if isinstance(module, Attention) and type(module).mix_positions is Attention.mix_positions:
            module.mix_positions = _each_position_alone  # type: ignore[method-assign]
    once, again = (_results(call, x, batch) for _ in range(2))
    if not all(map(is_close, once, again)):
        layer.eval()


def _each_position_alone(query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
    """It depends on each token's index, so a layer that reorders tokens around it is noticed."""
    if query.size(2) != batch.inputs.size(1):
        raise ValueError("it attends over another sequence than the batch's")
    indices = batch.part.indices if batch.part else torch.arange(query.size(2), device=key.device)
    others = (key + value).repeat_interleave(query.size(1) // key.size(1), 1)
    return (query + others) * indices.cos()[:, None]


def _compare(call: Call, x: Activations, batch: Batch) -> tuple[Activations, str]:
    """The layer's output, and what is wrong with it."""
    length = batch.inputs.size(1)
    indices = torch.arange(length, device=batch.inputs.device)
    third = length // 3  # the parts differ in length, and one has a gap, as on a cp rank
    parts = [
        torch.cat([indices[:third], indices[2 * third :]]),
        indices[third : 2 * third],
    ]

    def cut(tensor: Tensor, part: Tensor) -> Tensor:
        return tensor[:, part] if tensor.shape[1:2] == (length,) else tensor

    output, whole = call(x, batch.with_fields()), _results(call, x, batch)
    by_part = []
    for part in parts:
        given = cut(x, part) if isinstance(x, Tensor) else tuple(cut(t, part) for t in x)
        by_part.append(_results(call, given, select_tokens(batch, part)))
    for expected, *found in zip(whole, *by_part, strict=True):
        if expected.dim() == 0:
            if not is_close(torch.stack(found).sum(), expected):
                return output, "has a loss that is not a sum over the tokens"
        elif not all(is_close(t, cut(expected, p)) for t, p in zip(found, parts, strict=True)):
            return output, "gives other results on a part of a sequence than on the whole"
    return output, ""


def _results(call: Call, x: Activations, batch: Batch) -> Sequence[Tensor]:
    """The outputs, then the auxiliary losses."""
    batch = batch.with_fields()
    batch.losses = losses = list[Tensor]()
    output = call(x, batch)
    return [*([output] if isinstance(output, Tensor) else output), *(v.sum() for v in losses)]
