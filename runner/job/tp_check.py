"""Finding out whether a user's own layers are the same model under tensor parallelism.

Between a column-parallel and a row-parallel layer a rank has only its own features, so
`up(x).chunk(2, -1)` pairs other features at each tp size. A copy of each layer therefore runs
unsplit, and then split over the real tp ranks with the same weights.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.assembly import describe
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.collectives import SEQUENCE, own_positions
from runner.distributed.mesh import Mesh
from runner.distributed.placement import placement_of, whole, within
from runner.errors import InputError
from runner.job.probing import is_close, random_weights, short_batch, with_weights
from runner.nn.batch import Batch
from runner.pipeline.stage import Activations

MOST_TOKENS = 256  # shorter sequences keep their length, on which a layer may count


@torch.no_grad()
def check_tp_split(config: Config, example: Batch, mesh: Mesh) -> None:
    """Raise if a layer gives other results when it is split. All ranks of `mesh.tp` call it."""
    device, tp = mesh.device, mesh.tp
    layout = ParallelConfig(tp=tp.size, sequence_parallel=mesh.sequence_parallel)
    tp_mesh = Mesh(layout, tp.rank, device)
    tp_mesh.tp = tp  # its only group of several ranks
    layers = describe(config, Mesh(ParallelConfig(), device=device))
    split_layers = describe(config, tp_mesh)
    generator = torch.Generator().manual_seed(0)
    length = min(config.data.seq_len, MOST_TOKENS)
    batch = short_batch(example, length + -length % layout.sequence_unit, config, generator)
    split_batch = batch.with_fields()
    x: Activations = batch.inputs
    split_x = x
    for name in _up_to_last_of_users(layers):
        layer, split_layer = layers[name].eval(), split_layers[name].eval()
        weights = random_weights(layer, device, generator)
        unsplit = with_weights(layer, weights, device)
        split = with_weights(split_layer, _own_parts(weights, split_layer, name, mesh), device)
        try:
            x, again = unsplit(x, batch), unsplit(x, batch)
        except Exception:
            x = again = ()  # it can't take this batch, so only `task=verify` can judge it
        if _on_any_rank(not _tensors(x), mesh):
            return
        split_x, differs = _compare(split(split_x, split_batch), x, tp_mesh)
        is_random = not all(map(is_close, _tensors(x), _tensors(again)))
        if _on_any_rank(differs and not is_random, mesh):
            raise InputError(_explanation(name, mesh))


def _up_to_last_of_users(layers: Mapping[str, nn.Module]) -> list[str]:
    """The built-in head is often the largest layer, and no layer of the user's needs its output."""
    names = list(layers)
    while names and all(
        type(module).__module__.startswith("runner.") for module in layers[names[-1]].modules()
    ):
        names.pop()
    return names


def _own_parts(
    weights: Mapping[str, Tensor], split_layer: nn.Module, layer_name: str, mesh: Mesh
) -> dict[str, Tensor]:
    parts = {}
    for name, parameter in split_layer.named_parameters():
        placement = placement_of(parameter)
        if name not in weights or weights[name].shape != placement.shape:
            unsplit = list(weights[name].shape) if name in weights else "absent"
            raise InputError(
                f"{layer_name}.{name} is {list(placement.shape)} at parallel.tp={mesh.tp.size} but "
                f"{unsplit} in one process, so the two are different models. Give it the whole "
                "layer's size, and shard it with api.parameter(..., split=(dim, mesh.tp))"
            )
        parts[name] = weights[name][within(placement.box, whole(placement.shape))]
    return parts


def _compare(found: Activations, unsplit: Activations, mesh: Mesh) -> tuple[Activations, bool]:
    """The next split layer's input, and whether `found` differs from its part of `unsplit`.

    That input comes from `unsplit` where it can, so that rounding doesn't add up over the layers.
    A tensor whose features are still split is judged by what a later layer makes of it.
    """
    inputs, differs = [], False
    for ours, expected in zip(_tensors(found), _tensors(unsplit), strict=True):
        if ours.shape != expected.shape and expected.dim() > SEQUENCE:
            expected = own_positions(expected, mesh)
        is_comparable = ours.shape == expected.shape
        differs |= is_comparable and not is_close(ours, expected)
        inputs.append(expected if is_comparable else ours)
    return inputs[0] if isinstance(found, Tensor) else tuple(inputs), differs


def _tensors(x: Activations) -> tuple[Tensor, ...]:
    return (x,) if isinstance(x, Tensor) else tuple(x)


def _on_any_rank(condition: bool, mesh: Mesh) -> bool:
    return bool(mesh.tp.all_reduce_(torch.tensor([float(condition)], device=mesh.device)))


def _explanation(name: str, mesh: Mesh) -> str:
    positions = (
        " Elsewhere, parallel.sequence_parallel gives it only a part of the sequence, so it can't "
        "mix positions there."
    )
    return (
        f"the layer {name} gives other results at parallel.tp={mesh.tp.size} than in one process. "
        "Between a ColumnParallelLinear and a RowParallelLinear a rank has only its own features, "
        "so it can't cut or normalize them as a whole: in place of up(x).chunk(2, -1), use two "
        f"ColumnParallelLinear layers.{positions if mesh.sequence_parallel else ''} Change the "
        "layer, or try parallel.tp=1"
    )
