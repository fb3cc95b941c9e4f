"""Finding where a model's numbers stopped being finite.

Nothing here runs in a healthy step. The pass that went wrong is repeated with hooks on the layers,
and the ranks then compare what they saw. All ranks must call each function, and get one answer.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable

from torch import Tensor, nn

from runner.checkpoint.tensors import has_overflowed, overflow_message
from runner.data.sample import Samples
from runner.pipeline.model import Model
from runner.train.trainer import Trainer


def overflowed_weight(model: Model) -> str | None:
    """Names the first parameter that no forward pass can use, if there is one."""
    parameters = (shard for shard in model.shards if isinstance(shard.tensor, nn.Parameter))
    found = _union(model, (shard.name for shard in parameters if has_overflowed(shard.value)))
    return next((overflow_message(name) for name in model.names.values() if name in found), None)


def explain_loss(model: Model, forward: Callable[[], object]) -> str:
    """Names the first layer whose output isn't finite in `forward`, whose loss isn't."""
    layers = _layer_order(model)
    outputs, _ = _watch(model, forward)
    first = next((layer for layer in layers if layer in outputs), layers[-1])  # it gives the loss
    return f"{first} is the first layer whose output is not finite"


def explain_step(trainer: Trainer, samples: Samples, loss: float) -> str:
    """Names the layer at fault in the step on `samples`, which had `loss` and was skipped."""
    model, repeat = trainer.model, functools.partial(trainer.backward, samples)
    if not math.isfinite(loss):
        return explain_loss(model, repeat)
    parameters = _union(model, (s.name for s in model.trainable if not _has_finite_norm(s.grad)))
    layers = _layer_order(model)
    _, output_gradients = _watch(model, repeat)
    for previous, layer in reversed(list(zip([None, *layers], layers, strict=False))):
        if previous in output_gradients or any(p.startswith(f"{layer}.") for p in parameters):
            return f"{layer} is the first layer of the backward pass whose gradient is not finite"
    return trainer.mesh.numerics.norm_failure


def has_blown_up(loss: float, earlier: float) -> bool:
    """Whether `loss` is further above an `earlier` one than noise explains. NaN is."""
    return not loss <= earlier + max(1.0, abs(earlier) / 2)


def _watch(model: Model, run_pass: Callable[[], object]) -> tuple[set[str], set[str]]:
    """The layers whose output isn't finite, and those whose output's gradient isn't."""
    outputs, gradients = set[str](), set[str]()

    def note(found: set[str], layer: str, tensor: Tensor | None) -> None:
        if tensor is not None and not tensor.isfinite().all():
            found.add(layer)

    def on_output(layer: str, output: Tensor, _: object) -> None:
        note(outputs, layer, output)
        if output.requires_grad:
            output.register_hook(functools.partial(note, gradients, layer))

    with contextlib.ExitStack() as hooks:
        for stage in model.stages():
            hooks.enter_context(stage.register_output_hook(on_output))
        run_pass()
    return _union(model, outputs), _union(model, gradients)


def _layer_order(model: Model) -> list[str]:
    """The layers of all pipeline stages, from the embedding to the head."""
    pp = model.mesh.pp
    mine = {index * pp.size + pp.rank: stage.names for index, stage in enumerate(model.stages())}
    stages = dict(model.mesh.host.all_gather_items(mine.items()))
    return [layer for number in sorted(stages) for layer in stages[number]]


def _union(model: Model, names: Iterable[str]) -> set[str]:
    return set(model.mesh.host.all_gather_items(names))


def _has_finite_norm(gradient: Tensor) -> bool:
    flat = gradient.flatten()
    return bool(flat.dot(flat).isfinite())
