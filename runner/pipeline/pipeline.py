"""Runs micro-batches through the stages. A model without a pipeline is one stage of it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runner.distributed.spans import span
from runner.nn.batch import Batch
from runner.nn.context import split_sequences, sum_over_cp
from runner.pipeline.compiler import explaining_compiler_failures
from runner.pipeline.model import Model
from runner.pipeline.p2p import P2P, Transfer
from runner.pipeline.schedule import Action, pipeline_schedule

Tensors = tuple[Tensor, ...]

# A send is waited for, and its tensor freed, this many ticks later. By then it has long arrived.
SENDS_IN_FLIGHT = 2


@dataclass
class PipelineOutput:
    """What this rank's stages produced."""

    results: list[Tensor] = field(default_factory=list)  # the head's, on the last stage alone
    records: list[tuple[str, Tensor]] = field(default_factory=list)


class Pipeline:
    def __init__(self, model: Model) -> None:
        self.model, self.pp = model, model.mesh.pp
        self.stages = model.mesh.layout.stages
        self.own_stages = model.stages()
        self.p2p = P2P(model.mesh)

    @explaining_compiler_failures()
    def run(self, batches: Sequence[Batch], loss_scale: float | None = None) -> PipelineOutput:
        """Run `batches` forward and, given a `loss_scale`, backward from the scaled losses."""
        train = loss_scale is not None
        batches = [split_sequences(batch, self.model.mesh) for batch in batches]
        for stage in self.model:
            if stage.training != train:
                stage.train(train)
        output = PipelineOutput()
        arrived: dict[Action, tuple[Tensors, Transfer]] = {}
        kept: dict[Action, tuple[Tensors, Tensors, list[Tensor]]] = {}
        transfers: deque[Transfer] = deque()
        for tick in pipeline_schedule(self.pp.size, self.stages, len(batches), train):
            result: Tensors = ()
            if action := tick[self.pp.rank]:
                incoming: Tensors = ()
                if action in arrived:
                    incoming, transfer = arrived.pop(action)
                    transfer.wait_for_receives()
                    incoming = tuple(x.to(self.model.mesh.device) for x in incoming)
                if action.backward:
                    assert loss_scale is not None
                    last = action.micro == len(batches) - 1
                    result = self._backward(action, *kept.pop(action), incoming, loss_scale, last)
                else:
                    result, losses = self._forward(action, incoming, batches[action.micro], output)
                    if train:
                        kept[action._replace(backward=True)] = incoming, result, losses
            expected = self._exchange(tick, result, batches)
            transfers.append(self.p2p.flush())
            arrived |= {action: (buffers, transfers[-1]) for action, buffers in expected.items()}
            if len(transfers) > SENDS_IN_FLIGHT:
                transfers.popleft().finish()
        for transfer in transfers:
            transfer.finish()
        return output

    def _forward(
        self, action: Action, inputs: Tensors, batch: Batch, output: PipelineOutput
    ) -> tuple[Tensors, list[Tensor]]:
        """The activations to pass on, and the losses to start the backward pass from."""
        stage = self.own_stages[action.stage // self.pp.size]
        for tensor in _floating(inputs):
            tensor.requires_grad_(stage.training)
        batch.records = []
        with (
            span(f"forward/stage_{action.stage}", "forward"),
            torch.set_grad_enabled(stage.training),
        ):
            outputs, losses = stage(inputs, batch)
        output.records += batch.records
        if action.stage < self.stages - 1:
            return outputs, losses
        output.results.append(sum_over_cp(outputs[0].detach(), batch, self.model.mesh))
        return (), [outputs[0], *losses]

    def _backward(
        self,
        action: Action,
        inputs: Tensors,
        outputs: Tensors,
        losses: list[Tensor],
        grads: Tensors,
        loss_scale: float,
        last: bool,
    ) -> Tensors:
        """Accumulate the parameters' gradients, and return those of `inputs`."""
        pairs = [*zip(_floating(outputs), grads, strict=True)]
        pairs += [(loss, torch.full_like(loss, loss_scale)) for loss in losses]
        roots = [root for root, _ in pairs if root.requires_grad]
        stage = self.own_stages[action.stage // self.pp.size]
        with (
            span(f"backward/stage_{action.stage}", "backward"),
            torch.autograd.set_multithreading_enabled(False),  # only this thread has the timer
            self.model.data_parallel.backward(stage, last=last),
        ):
            torch.autograd.backward(roots, [grad for root, grad in pairs if root.requires_grad])
        return tuple(torch.zeros_like(x) if x.grad is None else x.grad for x in _floating(inputs))

    def _exchange(
        self, tick: list[Action | None], result: Tensors, batches: Sequence[Batch]
    ) -> dict[Action, Tensors]:
        """Queue the send of `result`, and the receives of what `tick` produces for this rank."""

        def kind(action: Action) -> object:
            return action.backward, action.stage, batches[action.micro].shapes

        moving = [action for action in tick if action and 0 <= action.successor.stage < self.stages]
        if (mine := tick[self.pp.rank]) in moving:
            assert mine is not None
            self.p2p.send(result, mine.successor.stage % self.pp.size, kind(mine))
        return {
            action.successor: self.p2p.receive(action.stage % self.pp.size, kind(action))
            for action in moving
            if action.successor.stage % self.pp.size == self.pp.rank
        }


def _floating(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point()]
