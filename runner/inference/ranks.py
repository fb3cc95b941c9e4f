"""Decoding on all ranks: rank 0's engine broadcasts each `Step`, which every `Replica` runs.

A user's own model may not suit the cache, which `cache_is_correct` finds out with a few steps.
"""

import logging
import pickle
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.config.schema import Config
from runner.distributed.groups import Group
from runner.inference.cache import SlotCache
from runner.inference.codec import Codec
from runner.inference.completion import Completion, completions
from runner.inference.engine import Engine, dummy_row
from runner.inference.options import Options
from runner.inference.sampling import score_rows
from runner.inference.steps import Row, SamplingParams, Score, Step
from runner.kernels.host import to_device
from runner.nn.batch import Batch
from runner.nn.cache import Tensors
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline

log = logging.getLogger(__name__)

T = TypeVar("T")
RunStep = Callable[[Step], list[list[Score]]]

# The other ranks wait for the next step however long a user takes. If rank 0 dies, its connections
# close, and that wakes them.
NO_TIMEOUT = timedelta(days=3650)

# For `cache_is_correct`.
DECODED_TOKENS = 6
# A multiple of the usual block sizes, so that a layer that pools blocks of tokens shows too.
MIXED_TOKENS = 240
COMPARED_SCORES = 32
# The most that rounding moves a log-probability. A false alarm costs only speed.
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1
SAME_SHAPES_TOLERANCE = 1e-5


def complete_prompts(
    prompts: Iterable[list[int]], options: Options, model: Model, codec: Codec, config: Config
) -> list[Completion]:
    """On rank 0, each prompt's tokens, scores and text under the model's present weights.

    Every rank must call this. It changes no weight and draws from no shared generator, so training
    can go on. Scores that aren't finite only end their completion.
    """

    def work(engine: Engine) -> list[Completion]:
        engine.add(done := list(completions(codec, prompts, options, config.seed)))
        while engine.load:
            engine.step()
        return done

    return with_engine(work, model, codec, config, pack_weights=False) or []


def with_engine(
    work: Callable[[Engine], T],
    model: Model,
    codec: Codec,
    config: Config,
    *,
    pack_weights: bool,
) -> T | None:
    """Call `work` on rank 0, with an engine that runs on all. Every rank must call this."""
    mesh = model.mesh
    replica = Replica(model, codec, pack_weights=pack_weights)

    def run(steps: list[Step]) -> list[list[list[Score]]]:
        return gathered_scores(replica.run(steps[mesh.dp.rank]) if steps else None, mesh.host)

    def run_everywhere(steps: list[Step]) -> list[list[list[Score]]]:
        _broadcast(steps, mesh.host)
        return run(steps)

    cached = uses_cache(replica, codec, config)
    if mesh.rank > 0:
        while (steps := _broadcast(None, mesh.host)) is not None:
            run(steps)
        return None
    result = work(Engine(run_everywhere, mesh.dp.size, config.generate, cached))
    _broadcast(None, mesh.host)
    return result


def gathered_scores(own: list[list[Score]] | None, group: Group) -> list[list[list[Score]]]:
    """What `Replica.run` gave to each loss rank of `group`, on all its ranks."""
    return [scores for scores in group.all_gather_object(own) if scores is not None]


def uses_cache(replica: "Replica", codec: Codec, config: Config) -> bool:
    """Warm `replica` up, and say whether its layers use the cache, and use it correctly.

    Every rank must call this, and gets the same answer.
    """
    host = replica.mesh.host
    replica.run(Step([dummy_row(codec, prefill=True)], 0, [], positions=2))
    cached = any(host.all_gather_object(replica.cache.used))
    if cached and config.model.own_code:
        cached = cache_is_correct(
            lambda s: gathered_scores(replica.run(s), host)[0], replica, codec
        )
        if not cached and host.rank == 0:
            log.warning(
                "a layer of this model needs the whole sequence, so it decodes without the cache, "
                "which is slower; see Your own layers in docs/generation.md"
            )
    return cached


def _broadcast(steps: list[Step] | None, group: Group) -> list[Step] | None:
    """Rank 0's `steps`, on every rank. An empty list is a ping, and None ends the other ranks."""
    if group.size == 1:
        return steps
    message = bytearray(pickle.dumps(steps))
    size, options = torch.tensor([len(message)]), dist.BroadcastOptions()
    options.rootRank = 0
    if group.rank > 0:
        options.timeout = NO_TIMEOUT
    group.process_group.broadcast([size], options).wait()
    message = message if group.rank == 0 else bytearray(int(size))
    dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0, group.process_group)
    received: list[Step] | None = pickle.loads(message)
    return received


class Replica:
    """Runs steps through this rank's stages. With `pack_weights`, the weights must not change.

    For `rollouts`, see `score_rows`.
    """

    def __init__(
        self, model: Model, codec: Codec, *, pack_weights: bool, rollouts: bool = False
    ) -> None:
        self.mesh, self.dtype = model.mesh, model.stages()[-1].dtype
        self.cache = SlotCache()
        self._pipeline, self._codec, self._rollouts = Pipeline(model), codec, rollouts
        # Inference mode has less overhead, but what a layer caches under it can't be trained on.
        self._no_grad = torch.inference_mode if pack_weights else torch.no_grad
        if pack_weights:
            model.prepack_weights()

    def run(self, step: Step) -> list[list[Score]] | None:
        """Each row's scores, on the replica's loss rank, and None on its other ranks."""
        with self._no_grad():
            output = self._pipeline.run([self._batch(step)], Decoding(step))
            if step.shared and any(row.draw is not None for row in step.rows):
                self.cache.fan_out(step)
            if not self.mesh.is_loss_rank:
                return None
            logits, vocab_size = output.results[0], self._codec.vocab_size
            return score_rows(step, logits, vocab_size, rollouts=self._rollouts)

    def _batch(self, step: Step) -> Batch:
        rows, device = step.read_rows, self.mesh.device
        fields = {name: to_device(x, device) for name, x in self._codec.format.fields(rows).items()}
        starts = to_device([[row.start] for row in rows], device)
        positions = starts + torch.arange(max([len(row.tokens) for row in rows]), device=device)
        self.cache.prepare(step, positions)
        # The mask grows with every step, so it is left out of the `Batch.shapes` that p2p keys on.
        batch = Batch(fields, self.cache)
        if self.cache.mask is not None:
            batch.fields |= {"positions": positions, "mask": self.cache.mask}
        return batch


class Decoding(Objective):
    """The logits that a step needs: of each row's last token, or of all if it scores a prompt."""

    whole_sequences = varying_shapes = True

    def __init__(self, step: Step) -> None:
        self._rows = step.read_rows

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        last = [[len(row.tokens) - 1] for row in self._rows]
        if max(last) == [0] or any(row.known for row in self._rows):
            return head.logits(batch)
        return head.logits_at(batch, to_device(last, batch.inputs.device))


def cache_is_correct(run: RunStep, replica: Replica, codec: Codec) -> bool:
    """Every rank must call this. `run` takes a step through `replica`."""
    tolerance = FP32_TOLERANCE if replica.dtype == torch.float32 else HALF_TOLERANCE
    if not _decode_equals_prefill(run, codec, tolerance):
        return False
    cache, replica.cache = replica.cache, _ReplayingCache()
    try:
        return _only_the_cache_mixes_positions(run, codec)
    finally:
        replica.cache = cache


def _decode_equals_prefill(run: RunStep, codec: Codec, tolerance: float) -> bool:
    """It doesn't if a layer ignores `batch.positions` or `batch.mask`."""
    length = min(DECODED_TOKENS, codec.context)
    tokens = [index * codec.vocab_size // (length + 1) for index in range(length + 1)]

    def logprobs(start: int, end: int) -> list[float]:
        known = tuple(tokens[start + 1 : end + 1])
        row = codec.format.row(tokens[:1], Row(tokens[start:end], start, known=known))
        return [score.logprob for score in run(Step([row], 0, [], length))[0]]

    prefilled = logprobs(0, length)
    decoded = [logprobs(start, start + 1)[0] for start in range(length)]
    return all(abs(a - b) <= tolerance for a, b in zip(prefilled, decoded, strict=True))


def _only_the_cache_mixes_positions(run: RunStep, codec: Codec) -> bool:
    """With all that the cache gives held fixed, earlier tokens must not reach the last one.

    Both passes have the same shapes and so round alike. Even a faint convolution or recurrence
    therefore shows, in any precision.
    """
    length = min(MIXED_TOKENS, codec.context)

    def last_logprobs(offset: int) -> list[float]:
        tokens = [(index + offset) % codec.vocab_size for index in range(length - 1)] + [0]
        row = Row(tokens, draw=SamplingParams(0.0), alternatives=COMPARED_SCORES)
        [[score]] = run(Step([codec.format.row([0], row)], 0, [], length))
        return [logprob for _, logprob in score.alternatives]

    pairs = zip(last_logprobs(0), last_logprobs(codec.vocab_size // 2), strict=True)
    return all(abs(a - b) <= SAME_SHAPES_TOLERANCE for a, b in pairs)


class _ReplayingCache(SlotCache):
    """Gives each layer what it got in its first pass, whatever it brings later."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[nn.Module, Tensors] = {}

    def extend(self, layer: nn.Module, *new: Tensor) -> Tensors:
        return super().extend(layer, *self._first.setdefault(layer, new))

    def extend_window(
        self, layer: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, window: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        key, value = self._first.setdefault(layer, (key, value))
        return super().extend_window(layer, key, value, mask, window)

    def recur(
        self, layer: nn.Module, advance: Callable[[Tensors | None], tuple[Tensor, Tensors]]
    ) -> Tensor:
        (output,) = self._first.setdefault(layer, (super().recur(layer, advance).clone(),))
        return output.clone()  # which the layer may change in place
