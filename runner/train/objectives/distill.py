"""`objective=distill`: matching a frozen teacher's probabilities of each labelled token."""

from collections.abc import Sequence

from torch import Tensor

from runner.data.sample import Samples
from runner.errors import InputError
from runner.nn.batch import Batch
from runner.pipeline.objective import LastLayer
from runner.pipeline.teacher import Teacher
from runner.train.objectives.base import TrainingObjective
from runner.train.state import Snapshot


class Distillation(TrainingObjective):
    """The forward KL, KL(teacher ‖ student). The student's cross-entropy is only logged."""

    statistics = ("train/cross_entropy",)
    teacher: Teacher  # which the job loads

    def micro_batches(self, samples: Samples, size: int) -> list[Batch]:
        if (highest := samples["tokens"].max()) >= (shared := self.teacher.kl.shared):
            raise InputError(
                f"the data holds the token id {highest}, but objective.teacher and the student "
                f"share only the ids below {shared}"
            )
        return super().micro_batches(samples, size)

    def before_micro_batch(self, batches: Sequence[Batch], index: int) -> None:
        self.teacher.run_ahead(batches, index)

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        divergence, cross_entropy = self.teacher.divergence(head, batch)
        batch.record("train/cross_entropy", cross_entropy)
        return divergence

    def save(self, snapshot: Snapshot) -> None:
        snapshot.values["teacher"] = self.teacher.fingerprint
