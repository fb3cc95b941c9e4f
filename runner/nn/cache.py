"""The decoding cache, as a layer sees it in `batch.cache`, which is None in training.

A layer declares what it keeps by asking for it, with itself as the key. The cache allocates that on
first use, and keeps each row's part with its sequence as sequences join and leave the batch.

    extend, extend_window    something for each position: keys and values, or a latent
    recur                    a state of a fixed size: a recurrence's, or a convolution's last inputs
    remember                 what only the prefill computes: cross-attention's keys and values
    objects                  anything else, in a dict for each row: another library's cache

A running sum over the sequence, which skips the padding after a short prompt:

    def advance(state):
        sums = x.cumsum(1) + (0 if state is None else state[0][:, None])
        return sums, (sums[range(len(x)), [n - 1 for n in batch.cache.lengths]],)

    y = x.cumsum(1) if batch.cache is None else batch.cache.recur(self, advance)
"""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

Tensors = tuple[Tensor, ...]


class DecodingCache(Protocol):
    """A layer makes one of these requests, once in each forward pass."""

    lengths: list[int]  # how many of each row's new tokens are real; padding follows them

    def extend(self, layer: nn.Module, *new: Tensor) -> Tensors:
        """Append each of `new`, [batch, heads, new, width], and return all its positions so far.

        All are kept in the dtype of the first. `batch.mask` hides what is beyond a row's end.
        """

    def extend_window(
        self, layer: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, window: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`extend` for a layer that keeps only its last `window` keys, with the mask for those."""

    def recur(
        self, layer: nn.Module, advance: Callable[[Tensors | None], tuple[Tensor, Tensors]]
    ) -> Tensor:
        """Call `advance` with the rows' state, keep the state that it returns, and give its output.

        A state is tensors of shape [batch, ...], or None where the sequences begin.
        """

    def remember(self, layer: nn.Module, compute: Callable[[], Tensors]) -> Tensors:
        """`compute()` of the prefill: tensors of shape [batch, heads, source's length, width]."""

    def objects(self, layer: nn.Module) -> list[dict[str, Any]]:
        """For each row, a dict that stays with its sequence. It is empty where that begins.

        Sequences that share a prompt's prefill each get a `copy.deepcopy` of it.
        """

    def visible_keys(self, mask: Tensor | None, window: int | None) -> list[int] | None:
        """How many of its first keys each row sees, if `mask` is a decode step's, unchanged."""
