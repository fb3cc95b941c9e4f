"""Checking a user's own layers against what the layout and the metrics assume of them.

Before the first pass, a copy of each layer runs on a short batch in fp32. It has random weights,
as a layer's own may start at zero and hide what it does.

    check_tp_split   unsplit, and split over the real tp ranks. Between a column-parallel and a
                     row-parallel layer a rank has only its own features, so `up(x).chunk(2, -1)`
                     pairs other features at each tp size.
    check_cp_split   on a whole sequence and on parts of it, as a cp rank sees only its own tokens.
                     Attention is replaced by a function of each position alone.

During evaluation, `HeadCheck` finds out whether the last layer's loss is the cross-entropy.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from runner.config import keys
from runner.config.model import ModelConfig
from runner.config.objective import ObjectiveConfig
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.distributed.collectives import SEQUENCE, own_positions
from runner.distributed.mesh import Mesh
from runner.distributed.placement import placement_of, whole, within
from runner.errors import InputError
from runner.models.attention import Attention
from runner.models.blocks import Head
from runner.models.describe import describe
from runner.nn.batch import IGNORE, Batch
from runner.nn.context import select_tokens
from runner.nn.skips import Skips, route_of
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.stage import Activations, unflattened
from runner.train.objectives import objective_of
from runner.transforms import all_transforms

TOLERANCE = 1e-3  # relative to the largest value
MAX_TP_PROBE_TOKENS = 256  # shorter sequences keep their length, on which a layer may count
CP_PROBE_TOKENS = 61  # a prime, so that no other dimension is mistaken for the sequence


class Passed(NamedTuple):
    """All that goes from one layer to the next."""

    x: Activations
    skips: Skips = ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.x, *self.skips) if isinstance(self.x, Tensor) else (*self.x, *self.skips)

    def holding(self, tensors: Iterable[Tensor]) -> "Passed":
        """The same form, with other `tensors`."""
        return Passed(*unflattened(tuple(tensors), like=self.x))


Call = Callable[[Passed, Batch], Passed]


def check_split_before_first_pass(model: Model, config: Config) -> None:
    """The checks wait for a real micro-batch, since layers may read any of the samples' fields."""

    def check_cp(_: nn.Module, inputs: tuple[object, Batch]) -> None:
        if inputs[1].part is not None:  # decoding doesn't split sequences
            cp_hook.remove()
            check_cp_split(config, inputs[1])

    def check_tp(_: nn.Module, inputs: tuple[object, Batch]) -> None:
        tp_hook.remove()
        check_tp_split(config, inputs[1], model.mesh)

    first_stage = model.stages()[0]
    if config.parallel.cp > 1 and (config.model.own_code or config.model.loss):
        cp_hook = first_stage.register_forward_pre_hook(check_cp)
    if config.parallel.tp > 1 and config.model.own_code:
        tp_hook = first_stage.register_forward_pre_hook(check_tp)


@torch.no_grad()
def check_tp_split(config: Config, example: Batch, mesh: Mesh) -> None:
    """Raise if a layer gives other results when it is split. All ranks of `mesh.tp` call it."""
    device, tp = mesh.device, mesh.tp
    layout = ParallelConfig(tp=tp.size, sequence_parallel=mesh.sequence_parallel)
    tp_mesh = Mesh(layout, tp.rank, device)
    tp_mesh.tp = tp  # its only group of several ranks
    whole_mesh = Mesh(ParallelConfig(), device=device)
    layers = describe(config, whole_mesh, all_transforms())
    split_layers = describe(config, tp_mesh, all_transforms())
    generator = torch.Generator().manual_seed(0)
    length = min(config.data.seq_len, MAX_TP_PROBE_TOKENS)
    batch = _short_batch(example, length + -length % layout.sequence_unit, config, generator)
    split_batch = batch.with_fields()
    x = split_x = Passed(batch.inputs)
    for name in _through_last_user_layer(layers):
        layer, split_layer = layers[name].eval(), split_layers[name].eval()
        weights = _random_weights(layer, device, generator)
        unsplit = _with_weights(name, layer, weights, whole_mesh)
        shards = _shard_weights(weights, split_layer, name, mesh)
        split = _with_weights(name, split_layer, shards, tp_mesh)
        try:
            x, again = unsplit(x, batch), unsplit(x, batch)
        except Exception:
            x = again = Passed(())  # it can't take this batch, so only `task=verify` can judge it
        if _on_any_rank(not x.tensors, mesh):
            return
        split_x, differs = _compare_with_whole(split(split_x, split_batch), x, tp_mesh)
        is_random = not all(map(_is_close, x.tensors, again.tensors))
        if _on_any_rank(differs and not is_random, mesh):
            raise InputError(_tp_advice(name, mesh))


@torch.no_grad()
def check_cp_split(config: Config, example: Batch) -> None:
    """Raise if a layer, or `model.loss`, gives other results on parts of a sequence."""
    mesh = Mesh(ParallelConfig(), device=example.inputs.device)
    layers = describe(config, mesh, all_transforms())
    # Another objective may need further models or fields, and is no part of the layers.
    objective = objective_of(keys.replace(config, {"objective": ObjectiveConfig()}), mesh)
    generator = torch.Generator().manual_seed(0)
    batch = _short_batch(example, CP_PROBE_TOKENS, config, generator)
    x = Passed(batch.inputs)
    for index, (name, layer) in enumerate(layers.items()):
        call = _with_weights(name, layer, _random_weights(layer, mesh.device, generator), mesh)
        if index == len(layers) - 1 and "tokens" in batch.fields:
            name += f" with model.loss={config.model.loss}" if config.model.loss else ""
            call = _with_loss(layer, call, objective)
        try:
            _make_position_wise(layer, call, x, batch)
            x, problem = _compare_with_parts(call, x, batch)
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


class HeadCheck:
    """Compares each loss of the last layer with the cross-entropy of that layer's logits."""

    def __init__(self, model: Model, config: ModelConfig) -> None:
        self.mesh, self.agrees, stage = model.mesh, True, model.stages()[-1]
        self.tolerance = 1e-4 if stage.dtype == torch.float32 else 1e-2
        head = stage.layers[-1]
        if stage.last and config.provider and not config.objective and type(head) is not Head:
            head.register_forward_hook(self._compare_loss)

    def is_cross_entropy(self) -> bool:
        """Whether all losses so far have agreed. All ranks must call it."""
        return all(self.mesh.host.all_gather_object(self.agrees))

    def _compare_loss(self, head: nn.Module, args: tuple[Activations, Batch], loss: Tensor) -> None:
        x, batch = args
        if batch.labels is None or not self.agrees:
            return
        try:
            logits = head(x, batch.with_fields(labels=None)).flatten(0, -2).float()
            labels = batch.labels.flatten()
            # On a GPU, a label outside the logits would fail as a device-side assertion.
            self.agrees = bool(labels.max() < logits.shape[-1]) and torch.allclose(
                F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="sum"),
                loss.float(),
                rtol=self.tolerance,
                atol=self.tolerance,
                equal_nan=True,
            )
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self.agrees = False  # it needs labels, or its output isn't logits over their classes


def _through_last_user_layer(layers: Mapping[str, nn.Module]) -> list[str]:
    """The built-in head is often the largest layer, and no layer of the user's needs its output."""
    names = list(layers)
    while names and all(
        type(module).__module__.startswith("runner.") for module in layers[names[-1]].modules()
    ):
        names.pop()
    return names


def _shard_weights(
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


def _compare_with_whole(found: Passed, unsplit: Passed, mesh: Mesh) -> tuple[Passed, bool]:
    """The next split layer's input, and whether `found` differs from its part of `unsplit`.

    That input comes from `unsplit` where it can, so that rounding doesn't add up over the layers.
    A tensor whose features are still split is judged by what a later layer makes of it.
    """
    inputs, differs = [], False
    for ours, expected in zip(found.tensors, unsplit.tensors, strict=True):
        is_long = expected.dim() > SEQUENCE and expected.size(SEQUENCE) % mesh.tp.size == 0
        if ours.shape != expected.shape and is_long:
            expected = own_positions(expected, mesh)
        is_comparable = ours.shape == expected.shape
        differs |= is_comparable and not _is_close(ours, expected)
        inputs.append(expected if is_comparable else ours)
    return found.holding(inputs), differs


def _on_any_rank(condition: bool, mesh: Mesh) -> bool:
    return bool(mesh.tp.all_reduce_(torch.tensor([float(condition)], device=mesh.device)))


def _tp_advice(name: str, mesh: Mesh) -> str:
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


def _make_position_wise(layer: nn.Module, call: Call, x: Passed, batch: Batch) -> None:
    """Make attention position-wise. A user's modules train, unless that makes them random."""
    for module in layer.modules():
        module.training = not type(module).__module__.startswith(("runner.", nn.Dropout.__module__))
        if isinstance(module, Attention) and type(module).mix_positions is Attention.mix_positions:
            module.mix_positions = _each_position_alone  # type: ignore[method-assign]
    once, again = (_results(call, x, batch) for _ in range(2))
    if not all(map(_is_close, once, again)):
        layer.eval()


def _each_position_alone(query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
    """It depends on each token's index, so a layer that reorders tokens around it is noticed."""
    if query.size(2) != batch.inputs.size(1):
        raise ValueError("it attends over another sequence than the batch's")
    indices = batch.indices_of(batch.inputs)
    others = (key + value).repeat_interleave(query.size(1) // key.size(1), 1)
    return (query + others) * indices.cos()[:, None]


def _compare_with_parts(call: Call, x: Passed, batch: Batch) -> tuple[Passed, str]:
    """The layer's output, and what is wrong with it."""
    length = batch.inputs.size(1)
    indices = torch.arange(length, device=batch.inputs.device)
    third = length // 3  # the parts differ in length, and one has a gap, as on a cp rank
    parts = [torch.cat([indices[:third], indices[2 * third :]]), indices[third : 2 * third]]

    def cut(tensor: Tensor, part: Tensor) -> Tensor:
        if tensor.shape[1:2] == (length,):
            return tensor[:, part]
        is_by_heads = tensor.dim() == 4 and tensor.size(2) == length
        return tensor[:, :, part] if is_by_heads else tensor

    output, whole = call(x, batch.with_fields()), _results(call, x, batch)
    by_part = []
    for part in parts:
        given = x.holding(cut(tensor, part) for tensor in x.tensors)
        by_part.append(_results(call, given, select_tokens(batch, part)))
    for expected, *found in zip(whole, *by_part, strict=True):
        if expected.dim() == 0:
            if not _is_close(torch.stack(found).sum(), expected):
                return output, "has a loss that is not a sum over the tokens"
        elif not all(_is_close(t, cut(expected, p)) for t, p in zip(found, parts, strict=True)):
            return output, "gives other results on a part of a sequence than on the whole"
    return output, ""


def _results(call: Call, x: Passed, batch: Batch) -> Sequence[Tensor]:
    """The outputs, then the auxiliary losses."""
    batch = batch.with_fields()
    batch.losses = losses = list[Tensor]()
    output = call(x, batch)
    return [*output.tensors, *(v.sum() for v in losses)]


def _short_batch(example: Batch, length: int, config: Config, generator: torch.Generator) -> Batch:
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


def _random_weights(
    layer: nn.Module, device: torch.device, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each matrix is a strided view of one short vector, so even a large layer takes no memory."""
    weights = {}
    for name, parameter in layer.named_parameters():
        shape, values = parameter.shape, torch.rand(sum(parameter.shape) + 1, generator=generator)
        values = (values - 0.5) * math.sqrt(12 / shape[-1]) if len(shape) > 1 else values + 0.5
        weights[name] = values.to(device).as_strided(shape, [1] * len(shape))
    return weights


def _with_weights(name: str, layer: nn.Module, weights: Mapping[str, Tensor], mesh: Mesh) -> Call:
    """`layer` as a function that uses `weights`, and leaves its input alone."""
    state = {path: buffer.to(mesh.device) for path, buffer in layer.named_buffers()} | dict(weights)

    def call(given: Passed, batch: Batch) -> Passed:
        x, skips = given.holding(tensor.clone() for tensor in given.tensors)

        def run(batch: Batch) -> Activations:
            return cast(Activations, functional_call(layer, state, (x, batch)))

        if (route := route_of(layer)) is None:
            return Passed(run(batch))
        return Passed(*route.call(name, run, batch, skips, mesh.numerics))

    return call


def _with_loss(layer: nn.Module, head: Call, objective: Objective) -> Call:
    """The last layer, and the loss that it is trained on."""

    def call(x: Passed, batch: Batch) -> Passed:
        def bound(batch: Batch) -> Tensor:
            return cast(Tensor, head(x, batch).x)

        return Passed(objective.compute(LastLayer(layer, bound, training=True), batch))

    return call


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = found.float(), expected.float()
    allowed = TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
