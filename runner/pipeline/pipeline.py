"""`Pipeline.run`: micro-batches through the model's stages. Without pp, there is one stage.

Every rank walks the same table of ticks (`schedule.py`). In each tick it

    1. waits for the input of its action, which was sent in an earlier tick;
    2. runs one stage forward or backward on one micro-batch;
    3. posts the send of its result, and the receives of what other ranks have just computed for it.

Between stages go a layer's outputs, usually one [batch, sequence, hidden], any skips, and their
gradients. The `Batch` is never sent, as every rank has it. The last stage ends in the objective:

    output = Pipeline(model).run(batches, objective, loss_scale=1.0)
    model.finish_gradients()
    loss = sum(output.results)  # on the last stage

A data-parallel replica may have one micro-batch fewer than others. FSDP and expert parallelism need
it in the collectives of every pass, so there it repeats its last one as a *filler*, whose loss has
the weight zero and whose outputs are dropped. Real data keeps the filler's numbers finite wherever
the step's are.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from runner.distributed.groups import network_errors, wait
from runner.distributed.mesh import Mesh
from runner.distributed.spans import span
from runner.nn.batch import Batch, Record
from runner.nn.context import split_sequences, sum_over_cp
from runner.pipeline.compiler import explaining_compiler_failures, varying_shapes
from runner.pipeline.model import Model
from runner.pipeline.objective import Objective
from runner.pipeline.schedule import Action, pipeline_schedule

Tensors = tuple[Tensor, ...]
Shapes = list[tuple[torch.dtype, list[int]]]

# A header describes a message: for each tensor its dtype, as an index into these, and its shape.
DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.bool,
)
HEADER_LENGTH = 1024  # enough for the skips of a U-net of 400 layers
# A send is waited for, and its tensor freed, this many ticks later. By then it has long arrived.
SENDS_IN_FLIGHT = 2


@dataclass
class PipelineOutput:
    """What this rank's stages produced."""

    results: list[Tensor] = field(default_factory=list)  # the objective's, on the last stage
    records: list[Record] = field(default_factory=list)


class Pipeline:
    def __init__(self, model: Model) -> None:
        self.model, self.pp = model, model.mesh.pp
        self.stages = model.mesh.layout.stages
        self.own_stages = model.stages()
        self.p2p = P2P(model.mesh)

    @explaining_compiler_failures()
    def run(
        self, batches: Sequence[Batch], objective: Objective, loss_scale: float | None = None
    ) -> PipelineOutput:
        """Compute `objective` for each micro-batch. All ranks of the pipeline call it together.

        With a `loss_scale`, the layers are in training mode, and the gradient of the results' sum,
        times that scale, is accumulated.
        """
        mesh = self.model.mesh
        with contextlib.ExitStack() as stack:
            if objective.varying_shapes:
                stack.enter_context(varying_shapes())
            if objective.whole_sequences:
                if loss_scale is not None:  # reducing the gradients would count each token again
                    raise ValueError("an objective that needs whole sequences can't be trained on")
                stack.enter_context(mesh.whole_sequences())
            else:
                batches = [split_sequences(batch, mesh) for batch in batches]
            if batches[-1].ends_short_share and self.model.data_parallel.communicates_in_each_pass:
                batches = [*batches, filler := batches[-1].with_fields()]
                filler.is_filler = True
            return self.run_schedule(batches, objective, loss_scale)

    def run_schedule(
        self, batches: Sequence[Batch], objective: Objective, loss_scale: float | None = None
    ) -> PipelineOutput:
        """`run`, for `batches` that it has split and filled up already."""
        train = loss_scale is not None
        for stage in self.model:
            if stage.training != train:
                stage.train(train)
        output = PipelineOutput()
        arrived: dict[Action, tuple[Tensors, _Transfer]] = {}
        kept: dict[Action, tuple[Tensors, Tensors, list[Tensor]]] = {}
        transfers: deque[_Transfer] = deque()
        for tick in pipeline_schedule(self.pp.size, self.stages, len(batches), train):
            if (entering := tick[0]) and entering.stage == 0 and not entering.backward:
                objective.before_micro_batch(batches, entering.micro)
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
                    scale = 0.0 if batches[action.micro].is_filler else loss_scale
                    result = self._backward(action, *kept.pop(action), incoming, scale, last)
                else:
                    batch = batches[action.micro]
                    result, losses = self._forward(action, incoming, batch, objective, output)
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
        self,
        action: Action,
        inputs: Tensors,
        batch: Batch,
        objective: Objective,
        output: PipelineOutput,
    ) -> tuple[Tensors, list[Tensor]]:
        """The activations to pass on, and the losses to start the backward pass from."""
        stage = self.own_stages[action.stage // self.pp.size]
        for tensor in _floating(inputs):
            tensor.requires_grad_(stage.training)
        batch.records = []
        with (
            span(f"forward/stage_{action.stage}", "forward"),
            torch.set_grad_enabled(stage.training),
            self.model.mesh.numerics.saving_activations(),
        ):
            outputs, losses = stage(inputs, batch, objective)
        if batch.auxiliary_weight != 1:
            losses = [loss * batch.auxiliary_weight for loss in losses]
        if batch.is_filler:
            output = PipelineOutput()  # which nobody reads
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


class P2P:
    """Sends and receives tuples of tensors, in batches that `flush` posts.

    A header of shapes precedes the first message of each `kind`, and later ones must match it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._sent: dict[Hashable, Shapes] = {}
        self._received: dict[Hashable, Shapes] = {}
        self._queued: list[dist.P2POp] = []
        self._headers: list[tuple[dist.Work, Tensor]] = []
        # Ranks that share GPUs use gloo, which sends and receives only CPU tensors.
        self._wire = mesh.device if mesh.pp.nccl else torch.device("cpu")

    def send(self, tensors: Sequence[Tensor], pp_rank: int, kind: Hashable) -> None:
        peer = self.mesh.pp.ranks[pp_rank]
        shapes = [(tensor.dtype, list(tensor.shape)) for tensor in tensors]
        if kind not in self._sent:
            self._sent[kind] = shapes
            header = _encode(shapes)
            with network_errors():
                work = dist.isend(header, peer, self.mesh.host.process_group)
            assert work is not None
            self._headers.append((work, header))
        if shapes != self._sent[kind]:
            raise ValueError(
                f"a stage's output changed from {self._sent[kind]} to {shapes} for a batch of the "
                "same shape; what passes between layers may depend only on the batch's shape"
            )
        self._queue(dist.isend, [t.detach().to(self._wire).contiguous() for t in tensors], peer)

    def receive(self, pp_rank: int, kind: Hashable) -> tuple[Tensor, ...]:
        """Buffers that are filled by the next `flush`. Under gloo they are on the host."""
        peer = self.mesh.pp.ranks[pp_rank]
        if kind not in self._received:
            header = torch.empty(HEADER_LENGTH, dtype=torch.int64)
            with network_errors():
                dist.recv(header, peer, self.mesh.host.process_group)
            self._received[kind] = _decode(header)
        device = self._wire
        buffers = [torch.empty(s, dtype=dtype, device=device) for dtype, s in self._received[kind]]
        self._queue(dist.irecv, buffers, peer)
        return tuple(buffers)

    def flush(self) -> "_Transfer":
        """Post all that was queued, as one batch."""
        operations, self._queued = self._queued, []
        headers, self._headers = self._headers, []
        with span("send_recv", "communication"), network_errors():
            works = dist.batch_isend_irecv(operations) if operations else []
        return _Transfer(operations, works, [work for work, _ in headers])

    def _queue(self, operation: object, tensors: list[Tensor], peer: int) -> None:
        group = self.mesh.pp.process_group
        self._queued += [dist.P2POp(operation, t, peer, group) for t in tensors]  # type: ignore[arg-type]


class _Transfer:
    """A batch of sends and receives under way. It keeps their tensors alive."""

    def __init__(
        self, operations: list[dist.P2POp], works: list[dist.Work], headers: list[dist.Work]
    ) -> None:
        self._operations = operations
        self._receiving, self._sending = works, headers
        if len(works) == len(operations):  # gloo returns one Work per op, NCCL one per batch
            pairs = list(zip(operations, works, strict=True))
            self._receiving = [work for operation, work in pairs if operation.op is dist.irecv]
            self._sending += [work for operation, work in pairs if operation.op is dist.isend]

    def wait_for_receives(self) -> None:
        works, self._receiving = self._receiving, []  # gloo hangs on a second wait
        wait(works)

    def finish(self) -> None:
        self.wait_for_receives()
        works, self._sending = self._sending, []
        wait(works)
        self._operations = []


def _encode(shapes: Shapes) -> Tensor:
    numbers = [len(shapes)]
    for dtype, shape in shapes:
        numbers += [DTYPES.index(dtype), len(shape), *shape]
    if len(numbers) > HEADER_LENGTH:
        raise ValueError(f"a layer passes on {len(shapes)} tensors, which is too many to describe")
    return torch.tensor(numbers + [0] * (HEADER_LENGTH - len(numbers)))


def _decode(header: Tensor) -> Shapes:
    numbers = iter(header.tolist())
    return [
        (DTYPES[next(numbers)], [next(numbers) for _ in range(next(numbers))])
        for _ in range(next(numbers))
    ]
