"""A stage around a layer that calls its blocks itself, as a model of `transformers` does.

The stage can't step from block to block, so it hooks onto them. For the buckets, the three layers
of such a model then become these units, in the order of their use:

    0            the embedding          and the layer's parameters outside its blocks, which
    1 to n       each of its n blocks   so stay gathered from the first unit to the last
    n + 1        the head

Recomputation and compilation apply to each block, and never to the layer as a whole.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.distributed.buckets import FsdpBucket
from runner.errors import InputError
from runner.kernels.matmul import autocast
from runner.kernels.threaded_operators import threaded_operators
from runner.nn.layer import Layer
from runner.nn.linear import as_single_operator
from runner.pipeline.stage import Stage, checkpointed, selective_contexts, without_wider_gradients


class OwnForward(Layer):
    """The layer between a model's embedding and its head. It may use the weights of both."""

    class_name: str  # for messages
    inner_blocks: Sequence[nn.Module]  # each takes the hidden states first, and returns them first
    tail: nn.Module  # it calls this after its blocks, and before it uses the head's weights
    can_recompute: bool


class OwnForwardStage(Stage):
    def __init__(self, layers: Mapping[str, nn.Module], **options: Any) -> None:
        super().__init__(layers, **options)
        _, body, _ = layers.values()
        assert isinstance(body, OwnForward)
        vars(self)["body"] = body  # which `layers` holds already
        self._recompute_blocks, self.recompute = self.recompute, False
        if self._recompute_blocks and not (body.can_recompute and body.inner_blocks):
            raise InputError(
                f"transformers' {body.class_name} doesn't support gradient checkpointing; try "
                "train.recompute=false"
            )
        self._compiled_block: Callable[..., Any] | None = None
        self._tail = len(body.inner_blocks) + 1
        self._unit, self._is_open = 0, False  # where the running pass is
        for unit, block in enumerate(body.inner_blocks, 1):
            block.register_forward_pre_hook(functools.partial(self._enter_block, unit))
            block.register_forward_hook(functools.partial(self._leave_block, unit))
            block.forward = functools.partial(self._run_block, block, block.forward)
        body.tail.register_forward_pre_hook(lambda *_: self._advance_to(self._tail))

    body: OwnForward

    def parameters_by_unit(self) -> list[list[nn.Parameter]]:
        embedding, body, head = super().parameters_by_unit()
        blocks = [list(block.parameters()) for block in self.body.inner_blocks]
        in_blocks = {parameter for block in blocks for parameter in block}
        others = [parameter for parameter in body if parameter not in in_blocks]
        return [embedding + others, *blocks, others + head]

    def compile_layers(self, *, first: bool) -> None:
        super().compile_layers(first=first)
        self._hooks_when_compiled = {}
        self._compiled_block = torch.compile(_call_block)

    def _before_layer(self, index: int) -> None:
        if index == 0:
            self._unit, self._is_open = 0, True
            super()._before_layer(0)
        elif index == len(self.layers) - 1:
            self._advance_to(self._tail)

    def _after_layer(self, index: int, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._close(outputs) if index == len(self.layers) - 1 else outputs

    def _enter_block(self, unit: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if unit <= self._unit and self._regathers():
            raise InputError(
                f"transformers' {self.body.class_name} doesn't call each of its blocks once and in "
                "order, which ddp=fsdp needs to free them; try ddp.keep_gathered=true"
            )
        if self._is_open and unit > self._unit:
            args = (*self._close(args[:1]), *args[1:])
        self._advance_to(unit)
        return args

    def _leave_block(self, unit: int, _: nn.Module, args: object, output: Any) -> Any:
        if not (self._is_open and unit == self._unit):
            return output
        if isinstance(output, Tensor):
            return self._close((output,))[0]
        if type(output) not in (tuple, list):
            raise InputError(
                f"transformers' {self.body.class_name} is refused: its blocks give a "
                f"{type(output).__name__}, in place of the hidden states"
            )
        return type(output)((*self._close(output[:1]), *output[1:]))

    def _advance_to(self, unit: int) -> None:
        """Every rank gathers the same units in the same order, also those of a skipped block."""
        while self._unit < unit:
            if self._is_open:
                self._close(())
            self._unit, self._is_open = self._unit + 1, True
            super()._before_layer(self._unit)

    def _close(self, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._is_open = False
        return super()._after_layer(self._unit, tuple(outputs))

    def _regathers(self) -> bool:
        buckets = self.buckets.buckets if self.buckets else ()
        return any(isinstance(bucket, FsdpBucket) for bucket in buckets)

    def _run_block(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        def run(*args: Any) -> Any:
            if self._compiled_block is None:
                with as_single_operator() if is_selective else contextlib.nullcontext():
                    return forward(*args, **kwargs)
            with without_wider_gradients(block):
                return self._compiled_block(forward, *args, **kwargs)

        # A compiled block chooses itself what to keep.
        is_selective = self._recompute_blocks == "selective" and self.training
        if not (self._recompute_blocks and self.training):
            return run(*args)
        device = next(block.parameters()).device
        contexts = functools.partial(self._contexts, device, is_selective)
        return checkpointed(run, *args, context_fn=contexts)

    def _contexts(self, device: torch.device, is_selective: bool) -> tuple[Any, Any]:
        """For a block's forward pass, and for its recomputation, which no stage is around."""
        keeps_some = is_selective and self._compiled_block is None
        first, again = selective_contexts() if keeps_some else [contextlib.nullcontext()] * 2

        @contextlib.contextmanager
        def as_in_forward() -> Iterator[None]:
            with again, threaded_operators(), autocast(self.dtype, device):
                yield

        return first, as_in_forward()


def _call_block(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
