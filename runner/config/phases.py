"""An entry of `data.phases`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from runner.config.section import Count, NonNegative, Section


class Phase(Section):
    """What changes once the share `at` of the run is done. The rest stays as it was."""

    at: Annotated[float, Field(gt=0, lt=1)]
    weights: list[NonNegative] | None = None
    seq_len: Count | None = None
    global_batch: Count | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.weights is None and self.seq_len is None and self.global_batch is None:
            raise ValueError("a phase should set weights, seq_len or global_batch")
        return self
