"""How the sequences of a micro-batch of DPO or GRPO become the rows that a model reads.

Samples are padded to `data.seq_len`, and several have the same prompt. Take the prompt "a b c" with
the completions "d e" and "f". A sequence's last token predicts nothing, so it is left out:

    padded    a b c d          a row each, as long as the longest
              a b c -
    packed    a b c d a b c    one row of isolated documents
    shared    a b c d c        the same, with one copy of what comes before the first label

In the last case only attention sees whole sequences. It gathers their tokens by the field
`unshared`, [0 1 2 3 0 1 4], and takes its results back to the row by `reshared`, [0 1 2 3 6]. On a
CPU, a short row gets a `mask` instead.
"""

import enum
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.config.schema import Config
from runner.data.sample import IGNORE, Samples
from runner.models.attention import Attention
from runner.models.blocks import Block
from runner.pipeline.model import Model

Integers = NDArray[np.int64]

# Lengths are rounded up to this, so that the kernels' caches see fewer shapes.
LENGTH_MULTIPLE = {"cpu": 16, "cuda": 64}
# A masked row may have this many times the scores of its sequences, and this many tokens.
MASK_OVER_SEQUENCES, MOST_MASKED = 2, 512


class Packing(enum.Enum):
    PADDED = enum.auto()
    PACKED = enum.auto()
    SHARED = enum.auto()

    @classmethod
    def for_model(cls, model: Model, config: Config) -> "Packing":
        """The densest that can't change a result. All ranks call it.

        Dropout masks and the experts' balance go by rows, which then must not depend on the size of
        a micro-batch. Of layers that aren't ours, we can't tell.
        """
        own = config.model
        is_ours = own.family.built_of_our_parts and not own.own_code
        if not is_ours or own.moe.experts or own.dropout or own.lora.dropout:
            return cls.PADDED
        blocks = (layer for layer in model.layers().values() if isinstance(layer, Block))
        only_attends = all(isinstance(block.attention, Attention) for block in blocks)
        can_share = all(model.mesh.host.all_gather_object(only_attends))
        return cls.SHARED if can_share and config.parallel.cp == 1 else cls.PACKED


class Rows(NamedTuple):
    fields: Samples  # for the model
    places: Integers  # [sequences, the longest]: where each labelled token is in the flattened rows


def lengths_of(labels: Integers) -> Integers:
    """Of each sequence, up to its last label. One without any keeps a token."""
    return np.asarray(((labels != IGNORE) * np.arange(labels.shape[-1])).max(-1) + 1)


def rows_of(samples: Samples, packing: Packing, config: Config) -> Rows:
    """The sequences of `samples`, which are [samples, ..., sequence], as a model's inputs."""
    tokens, labels = (samples[n].reshape(-1, samples[n].shape[-1]) for n in ("tokens", "labels"))
    lengths, ids = lengths_of(labels), samples["sample_ids"]
    columns = np.arange(lengths.max())
    if packing is Packing.PADDED:
        width = min(_rounded(len(columns), config), tokens.shape[1])
        fields = {"tokens": tokens[:, :width], "labels": labels[:, :width]}
        fields["sample_ids"] = ids.repeat(len(tokens) // len(ids))
        return Rows(fields, np.arange(len(tokens))[:, None] * width + columns)

    tokens, labels = tokens[:, columns], labels[:, columns]
    shared = _shared_lengths(tokens, labels) if packing is Packing.SHARED else 0 * lengths
    is_real = columns < lengths[:, None]
    is_own = is_real & (columns >= shared[:, None])
    places = is_own.cumsum().reshape(is_own.shape) - 1
    for sequence in np.flatnonzero(shared):
        places[sequence, : shared[sequence]] = places[sequence - 1, : shared[sequence]]
    sequences, positions = np.indices(tokens.shape)
    count = int(is_own.sum())
    padding = _rounded(count, config) - count

    def row(values: Integers, pad: int) -> Integers:
        return np.pad(values, (0, padding), constant_values=pad)[None]

    fields = {
        "tokens": row(tokens[is_own], 0),
        "labels": row(labels[is_own], IGNORE),
        "positions": row(positions[is_own], 0),
        "documents": row(sequences[is_real], len(tokens) - 1),  # no token sees a later one
        "sample_ids": ids[:1],
    }
    if shared.any() and _suits_a_mask(count, lengths, config):
        del fields["documents"]
        fields["mask"] = _mask(places, lengths, count + padding)[None, None]
    elif shared.any():
        fields["unshared"] = row(places[is_real], 0)
        fields["reshared"] = row(np.flatnonzero(is_own[is_real]), 0)
    return Rows(fields, places)


def _shared_lengths(tokens: Integers, labels: Integers) -> Integers:
    """How many first tokens each sequence has in common with the one before, none labelled."""
    is_same = (tokens[1:] == tokens[:-1]) & (labels[1:] == IGNORE) & (labels[:-1] == IGNORE)
    lengths = lengths_of(labels)
    most = np.minimum(lengths[1:], lengths[:-1]) - 1
    return np.append(0, np.minimum(is_same.cumprod(1).sum(1), most))


def _suits_a_mask(count: int, lengths: Integers, config: Config) -> bool:
    """Whether a CPU scores all pairs of a row's tokens sooner than it gathers its sequences."""
    is_small = count**2 <= MASK_OVER_SEQUENCES * np.square(lengths).sum() and count <= MOST_MASKED
    return bool(is_small) and config.device == "cpu" and config.model.window is None


def _mask(places: Integers, lengths: Integers, size: int) -> NDArray[np.bool_]:
    mask = np.eye(size, dtype=bool)
    for own, length in zip(places, lengths, strict=True):
        mask[np.ix_(own[:length], own[:length])] = True
    return np.tril(mask)


def _rounded(length: int, config: Config) -> int:
    """Up to a length that any layout which the run may use can split."""
    parallel = config.parallel
    split = config.train.exact_max_tp or 2 * parallel.cp * parallel.sequence_unit
    unit = math.lcm(LENGTH_MULTIPLE.get(config.device, LENGTH_MULTIPLE["cpu"]), split)
    return -(-length // unit) * unit
