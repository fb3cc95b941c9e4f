"""A stage: consecutive layers of a model. Whatever runs a model's layers in order does it here.

For each layer, `Stage.forward`

    1. waits for its weights, which ZeRO and FSDP all-gather (`buckets`);
    2. calls `layer(x, batch)` under autocast, perhaps compiled or checkpointed;
    3. casts its output to the compute dtype, so that it doesn't matter where the stages are cut.

`x` is `batch.inputs` for the model's first layer. After that it is [batch, sequence, hidden], or
any tuple of tensors. The model's last layer is handed to the objective instead of being called:

    hidden, _ = first_stage((), batch, objective)
    (loss,), auxiliary_losses = last_stage(hidden, batch, objective)

Between stages, `x` is followed by the skips that later layers will receive (`nn/skips.py`).
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.hooks import RemovableHandle

from runner.distributed.data_parallel import StageBuckets
from runner.distributed.initial import key_of
from runner.distributed.numerics import Numerics
from runner.kernels.attention import generator_of
from runner.kernels.matmul import autocast
from runner.kernels.threaded_operators import threaded_operators
from runner.nn.batch import Batch
from runner.nn.head import VocabParallelHead
from runner.nn.layer import layers_in
from runner.nn.linear import as_single_operator
from runner.nn.skips import Skips, route_of
from runner.pipeline.compiler import hook_count
from runner.pipeline.objective import LastLayer, Objective

T = TypeVar("T")
Activations = Tensor | tuple[Tensor, ...]
OutputHook = Callable[[str, Tensor, Batch], None]  # gets a layer's name and its first output

# Selective recomputation keeps the outputs of the operators that have one of these in their name.
EXPENSIVE_OPERATORS = frozenset({"linear", "matmul", "mm", "addmm", "bmm", "attention"})


class Stage(nn.Module):
    """Runs each layer as `layer(x, batch)`. The model's first layer gets `batch.inputs`."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        *,
        last: bool,
        seed: int,
        numerics: Numerics,
        dtype: torch.dtype,
        recompute: bool | Literal["selective"] = False,
    ) -> None:
        super().__init__()
        self.names = list(layers)
        self.layers = nn.ModuleList(layers.values())
        self.last, self.seed, self.dtype, self.recompute = last, seed, dtype, recompute
        self.numerics, self._scope = numerics, numerics.for_stage(layers)
        self._routes = {name: route for name, layer in layers.items() if (route := route_of(layer))}
        self.buckets: StageBuckets | None = None  # set by the data-parallel engine
        self._output_hooks: OrderedDict[int, OutputHook] = OrderedDict()
        self._compiled_call: Callable[..., Activations] = _call
        self._hooks_when_compiled: dict[str, int] = {}  # by the name of each compiled layer

    def forward(
        self, inputs: tuple[Tensor, ...], batch: Batch, objective: Objective
    ) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """The activations for the next stage, or the objective's result, and auxiliary losses."""
        skips: Skips = ()
        if (route := self._routes.get(self.names[0])) and route.arriving:
            inputs, skips = inputs[: -len(route.arriving)], inputs[-len(route.arriving) :]
        x = _from_previous_stage(inputs) if inputs else batch.inputs
        batch = batch.with_fields()  # what layers derive and keep in it lasts only for this pass
        batch.losses = losses = list[Tensor]()
        for index, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
            self._before_layer(index)
            if isinstance(x, Tensor) and x.requires_grad:
                x = self.numerics.as_replicated(x)
            given = name, layer, x, skips
            if is_head := self.last and name == self.names[-1]:
                call: Callable[..., Any] = functools.partial(self._run_head, *given)
                x, skips = objective.compute(LastLayer(layer, call, self.training), batch), ()
            elif self.recompute is True and self.training:
                x, skips = checkpointed(self._run_with_skips, *given, batch)
            elif self.recompute and self.training and not self._is_compiled(name, layer):
                contexts = selective_contexts
                x, skips = checkpointed(self._run_with_skips, *given, batch, context_fn=contexts)
            else:
                x, skips = self._run_with_skips(*given, batch)
            outputs = (x, *skips) if isinstance(x, Tensor) else (*x, *skips)
            if not is_head:
                outputs = tuple(self._scope.output(self._round(output)) for output in outputs)
                for hook in () if batch.is_filler else self._output_hooks.values():
                    hook(name, outputs[0], batch)
            outputs = self._after_layer(index, outputs)
            x, skips = unflattened(outputs, like=x)
        batch.losses = None
        return (*_for_next_stage(x), *skips), losses

    def parameters_by_unit(self) -> list[list[nn.Parameter]]:
        """What `buckets` gathers and reduces together, in the order of use: a unit is a layer."""
        return [list(layer.parameters()) for layer in self.layers]

    def _before_layer(self, index: int) -> None:
        if self.buckets is not None:
            self.buckets.before_layer(index, index + 1)

    def _after_layer(self, index: int, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return outputs if self.buckets is None else self.buckets.after_layer(index, outputs)

    def register_output_hook(self, hook: OutputHook) -> RemovableHandle:
        """Show `hook` what each layer but the model's last passes on.

        Unlike a module's hook, it leaves the layer compiled, and no recomputation calls it.
        """
        handle = RemovableHandle(self._output_hooks)
        self._output_hooks[handle.id] = hook
        return handle

    def compile_layers(self, *, first: bool) -> None:
        """Compile the loss, and each layer between the embedding and the head as one graph.

        Equal layers share their graph. `first` says that this stage begins with the embedding.
        """
        self._compiled_call = torch.compile(
            _call_selectively if self.recompute == "selective" else _call
        )
        between = range(int(first), len(self.names) - int(self.last))
        self._hooks_when_compiled = {self.names[i]: hook_count(self.layers[i]) for i in between}
        for module in self.modules():
            if isinstance(module, VocabParallelHead):
                module.compile_loss()

    def _is_compiled(self, name: str, layer: nn.Module) -> bool:
        """A layer runs in eager mode while it has a callback's hooks.

        Those tend to count or store things, and each new state would be compiled again.
        """
        hooks = self._hooks_when_compiled.get(name)
        return hooks is not None and hooks == hook_count(layer)

    def _run_head(self, *given: Any, **options: Any) -> Activations:
        """It may receive skips, but passes none on."""
        return self._run_with_skips(*given, **options)[0]

    def _run_with_skips(
        self,
        name: str,
        layer: nn.Module,
        x: Activations,
        skips: Skips,
        batch: Batch,
        **options: Any,
    ) -> tuple[Activations, Skips]:
        if (route := self._routes.get(name)) is None:
            return self._run(name, layer, x, batch, **options), ()
        run = functools.partial(self._run, name, layer, x, **options)
        return route.call(name, run, batch, skips, self.numerics)

    def _run(
        self, name: str, layer: nn.Module, x: Activations, batch: Batch, **options: Any
    ) -> Activations:
        device, compiled = batch.inputs.device, self._is_compiled(name, layer)
        # Reseed, so that PyTorch's own RNG is reproducible after a resume.
        if self.training or self.numerics.layout_invariant:
            generator_of(device).manual_seed(key_of(self.seed, batch.key, name))
        selective = self.recompute == "selective" and self.training
        scope = self._scope.around(name, layer, decoding=batch.cache is not None)
        with threaded_operators(), autocast(self.dtype, device), scope:
            if not compiled and not selective:  # an `ExitStack` would slow decoding
                return _call(layer, x, batch, **options)
            with contextlib.ExitStack() as stack:
                if compiled:
                    for module in layers_in([layer]):
                        module.precompute(batch)
                    stack.enter_context(batch.around_compiled())
                    stack.enter_context(without_wider_gradients(layer))
                if selective:
                    stack.enter_context(_allow_side_effects() if compiled else as_single_operator())
                return (self._compiled_call if compiled else _call)(layer, x, batch, **options)

    def _round(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if x.is_floating_point() else x


def unflattened(tensors: tuple[Tensor, ...], *, like: Activations) -> tuple[Activations, Skips]:
    """The first of `tensors` as activations of the form of `like`, and the others."""
    if isinstance(like, Tensor):
        return tensors[0], tensors[1:]
    return tensors[: len(like)], tensors[len(like) :]


def _for_next_stage(x: Activations) -> tuple[Tensor, ...]:
    """Only tensors cross a cut, so a marker tells a tuple of one tensor from a bare tensor."""
    if isinstance(x, Tensor):
        return (x,)
    is_ambiguous = len(x) == 1 or _is_marker(x[-1])
    return (*x, x[0].new_zeros((), dtype=torch.bool)) if is_ambiguous else x


def _from_previous_stage(tensors: tuple[Tensor, ...]) -> Activations:
    if len(tensors) == 1:
        return tensors[0]
    return tensors[:-1] if _is_marker(tensors[-1]) else tensors


def _is_marker(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool and tensor.dim() == 0


@contextlib.contextmanager
def without_wider_gradients(layer: nn.Module) -> Iterator[None]:
    """Dynamo can't trace a half-precision parameter while it has an fp32 `.grad`, as under ZeRO."""
    grads = {p: p.grad for p in layer.parameters() if p.grad is not None and p.itemsize == 2}
    for parameter in grads:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, grad in grads.items():
            parameter.grad = grad


def _call(layer: nn.Module, x: Activations, batch: Batch, **options: Any) -> Activations:
    return cast(Activations, layer(x, batch, **options))


def _call_selectively(layer: nn.Module, x: Activations, batch: Batch) -> Activations:
    """The compiler must trace the checkpoint itself, as it doesn't run under a dispatch mode."""
    if not layer.training:
        return _call(layer, x, batch)
    return checkpointed(_call, layer, x, batch, context_fn=selective_contexts)


def checkpointed(run: Callable[..., T], *args: Any, **options: Any) -> T:
    result: T = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **options)
    return result


def _allow_side_effects() -> Any:
    """A layer may add a loss to its batch, which the recomputation must not do again."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_expensive_outputs)


def _keep_expensive_outputs(
    _: object, operator: Any, *__: object, **___: object
) -> CheckpointPolicy:
    return (
        CheckpointPolicy.MUST_SAVE if is_expensive(operator) else CheckpointPolicy.PREFER_RECOMPUTE
    )


def is_expensive(operator: Any) -> bool:
    return not EXPENSIVE_OPERATORS.isdisjoint(operator.__name__.partition(".")[0].split("_"))
