"""A frozen model that runs a few micro-batches ahead of the one that learns from it.

    teacher.run_ahead(batches, index)     all ranks, before the student begins a micro-batch
    teacher.divergence(head, batch)       the last stage, when the student has reached its head

The teacher's pass stops before its last layer, whose input waits until the student's is there too.
So the last stage holds the hidden states of only a few micro-batches, however many a step has.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runner.nn.batch import Batch
from runner.nn.head import VocabParallelHead
from runner.nn.kl import Divergence, TeacherLogits
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline

# Each pass of the teacher fills and drains the pipeline, which this many micro-batches for each
# further pipeline rank keep below a ninth of its time.
MICRO_BATCHES_AHEAD = 8


class Teacher(Objective):
    """`model` has the student's layout. `fingerprint` is that of its weights."""

    def __init__(self, model: Model, kl: Divergence, fingerprint: str) -> None:
        self.pipeline, self.kl, self.fingerprint = Pipeline(model), kl, fingerprint
        self.at_a_time = 1 + MICRO_BATCHES_AHEAD * (model.mesh.pp.size - 1)
        self.waiting: deque[tuple[LastLayer, Batch]] = deque()
        of_head = set(model.stages()[-1].layers[-1].parameters())
        self.head_buckets = [b for b in model.data_parallel.buckets if of_head & set(b.parameters)]

    def run_ahead(self, batches: Sequence[Batch], index: int) -> None:
        """See to it that `batches[index]` has been through all layers but the last."""
        if index == 0:
            self.waiting.clear()  # of a pass that failed
        if index % self.at_a_time == 0:
            self.pipeline.run_schedule(batches[index : index + self.at_a_time], self)

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        self.waiting.append((head, batch))
        return torch.zeros((), device=batch.inputs.device)

    def divergence(self, student: LastLayer, batch: Batch) -> tuple[Tensor, Tensor]:
        """The next micro-batch's KL(teacher ‖ student), and the student's cross-entropy."""
        (teacher, its_batch), labels = self.waiting.popleft(), batch.fields["labels"]
        logits: list[TeacherLogits] = []
        cross_entropy: list[Tensor] = []

        def prepare(projection: VocabParallelHead, x: Tensor) -> Tensor:
            logits.append(TeacherLogits(projection, x))
            return x

        def self_sliced(projection: VocabParallelHead, x: Tensor) -> Tensor:
            return projection.mesh.numerics.self_sliced(prepare, projection, x)

        def compare(projection: VocabParallelHead, x: Tensor) -> Tensor:
            loss, other = self.kl.fused(projection, x, logits.pop(), labels)
            cross_entropy.append(other)
            return loss

        with self._head_gathered():
            if not (student.is_fused and teacher.is_fused):
                with torch.no_grad():
                    whole = teacher.logits(its_batch)
                return self.kl.of_logits(student.logits(batch), whole, labels)
            with torch.no_grad():
                teacher.call(its_batch, readout=self_sliced)
            return student.call(batch, readout=compare), cross_entropy[0]

    @contextlib.contextmanager
    def _head_gathered(self) -> Iterator[None]:
        """FSDP has freed the last layer's weights at the end of the teacher's pass."""
        for bucket in self.head_buckets:
            bucket.start_gather()
        for bucket in self.head_buckets:
            bucket.wait_for_weights()
        yield
        for bucket in self.head_buckets:
            bucket.release_weights()
