"""What a network calls in place of its embedding and its output projection.

Both weights are our tables, which the first and the last layer hold. So they have the usual names,
tp splits them, and FSDP frees them while the blocks run.
"""

from collections.abc import Callable

from torch import Tensor, nn

from runner.distributed.placement import placement_of
from runner.nn.head import VocabParallelHead
from runner.nn.layers import VocabParallelEmbedding


class Projection(nn.Module):
    """In the network, in place of its output projection."""

    project: Callable[[Tensor], Tensor]  # for the running pass

    def __init__(self, output: VocabParallelHead, bias: nn.Parameter | None) -> None:
        super().__init__()
        self._output, self.bias = [output], bias  # in a list, as the head's layer holds it
        self.out_features, self.in_features = placement_of(output.weight).shape

    @property
    def weight(self) -> Tensor:
        return self._output[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x)

    def logits(self, x: Tensor) -> Tensor:
        logits = self._output[0](x, None)
        return logits if self.bias is None else logits + self.bias


class _LookUp(nn.Embedding):
    """Goes beneath the class of the network's embedding, which may scale what this gives."""

    table: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        rows = self.table(input)
        if self.padding_idx is None or not rows.requires_grad:
            return rows
        return rows.where((input != self.padding_idx)[..., None], rows.detach())


def look_up_in(embedding: nn.Embedding, table: VocabParallelEmbedding) -> None:
    """Its class's own `forward` stays, and only the call of `super().forward` goes to `table`."""
    del embedding.weight
    kind = type(embedding)
    embedding.__class__ = (
        _LookUp if kind is nn.Embedding else type(kind.__name__, (kind, _LookUp), {})
    )
    vars(embedding).update(table=table, weight=table.weight)  # which the first layer holds


def project_by(network: nn.Module, theirs: nn.Linear, output: VocabParallelHead) -> Projection:
    projection = Projection(output, theirs.bias)
    for path, module in list(network.named_modules(remove_duplicate=False)):
        if module is theirs:
            network.set_submodule(path, projection)
    return projection
