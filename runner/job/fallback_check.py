"""Testing a model of `transformers` before its first step, on the real ranks with its real weights.

A few passes over random tokens answer these, in this order:

    Does it run, and is it causal?                   otherwise it is refused
    Does each block give the same under tp?          likewise
    Are its logits only scaled or capped?            if so the head fuses the loss
    Is our loss its own?                             otherwise it is refused
    Do packed documents equal separate ones?         by their positions, or else in padded rows
    Does decoding with a cache equal no cache?       with ours, or else its own, or else none

Whether one text reaches another is seen between two rows of one batch. They go through the same
kernels and so round alike, and even a faint leak shows, in any precision.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.config.schema import Config
from runner.config.task import Purpose
from runner.config.timeline import seq_lens
from runner.errors import InputError
from runner.inference.cache import SlotCache
from runner.inference.steps import Row, Step, padded
from runner.job.fallback_splits import comparing_splits
from runner.lora.layers import AdapterDropout
from runner.models.fallback.configs import one_line, rope_changes_after, rows_matter_after
from runner.models.fallback.layers import FallbackHead, TheirForward
from runner.nn.batch import IGNORE, Batch
from runner.pipeline.model import Model
from runner.pipeline.objective import LastLayer, Objective
from runner.pipeline.pipeline import Pipeline

log = logging.getLogger(__name__)

TOKENS = 32
WITHOUT_DOCUMENTS = "data.packing=stream data.isolate_documents=false"
# Relative to the largest value: between two rows of one batch, and between other shapes.
SAME_SHAPES_TOLERANCE, FP32_TOLERANCE, HALF_TOLERANCE = 1e-5, 1e-4, 5e-2
# The exponents of logits that show a scale at one end, and a cap at the other.
SMALLEST_PROBE, LARGEST_PROBE = -10, 14
NOT_THE_MODELS = (InputError, torch.OutOfMemoryError, torch.distributed.DistError)  # faults


class _AnyShape(Objective):
    varying_shapes = True


class _LastLogits(_AnyShape):
    def __init__(self, count: int) -> None:
        self.count = count

    def compute(self, head: LastLayer, batch: Batch) -> Tensor:
        positions = torch.arange(batch.tokens.size(1), device=batch.tokens.device)
        return head.logits_at(batch, positions[None, -self.count :])


def check_fallback(model: Model, config: Config) -> None:
    """Refuse the model, or turn on the shortcuts that suit it. All ranks call this together."""
    check = _Check(model, config)
    with check.refusing_failures():
        check.is_causal()
        if config.parallel.tp > 1:
            check.splits_alike()
        check.fuse_loss_and_compare_with_its_own()
        check.choose_packing()
        if config.model.lora.dropout and config.purpose.optimizes:
            check.suits_lora_dropout()
        check.choose_cache()


class _Check:
    def __init__(self, model: Model, config: Config) -> None:
        (stage,) = model.stages()
        _, body, head = stage.layers
        self.regathers = model.data_parallel.communicates_in_each_pass
        assert isinstance(body, TheirForward) and isinstance(head, FallbackHead)
        self.config, self.mesh, self.pipeline = config, model.mesh, Pipeline(model)
        self.body, self.head, self.shortcuts = body, head, body.shortcuts
        self.subject = f"transformers' {body.class_name}"
        self.tolerance = FP32_TOLERANCE if stage.dtype == torch.float32 else HALF_TOLERANCE
        self.rope_limit = rope_changes_after(body.network.config)
        self.row_limit = rows_matter_after(body.network.config)
        self.length = int(min(TOKENS, config.model.positions, self.rope_limit))
        self.middle = self.length * 2 // 5  # where the second of two documents begins
        self.text, other = self._random_tokens(2, self.length)
        self.other_end = torch.cat([self.text[: self.middle], other[self.middle :]])
        self.other_start = torch.cat([other[: self.middle], self.text[self.middle :]])

    def is_causal(self) -> None:
        logits = self._run(torch.stack([self.text, self.other_end]))[:, : self.middle]
        self._require(bool(logits.isfinite().any(-1).all()), "its logits aren't finite")
        self._require(
            _errors(*logits).max() <= self.tolerance,
            "a position's logits depend on later tokens. If it is an encoder such as BERT, set "
            "is_decoder in its config.json",
        )

    def splits_alike(self) -> None:
        with comparing_splits(self.body, self.config, self.mesh) as problems:
            self._run(self.text[None])
        for problem in self.mesh.host.all_gather_items(problems):
            raise self._refusal(f"by its published plan, {problem}; try parallel.tp=1")

    def fuse_loss_and_compare_with_its_own(self) -> None:
        """Most classes shift the labels themselves, and a few leave that to their caller."""
        tokens, outputs = self.text[None], list[Any]()
        with self._calling(lambda call, *given: call(*given, labels=tokens.clone()), outputs):
            self._run(tokens)
        scale_and_cap = self._scale_and_cap()
        if self._agreed(scale_and_cap is not None) and scale_and_cap:
            self.shortcuts.logit_scale, cap = scale_and_cap
            self.head.output.cap_logits(cap)
        own = outputs[0]
        self._require(
            _errors(self._run(tokens)[0], own.logits[0]).max() <= self.tolerance,
            "its logits can't be reproduced",
        )
        shifted = torch.cat([tokens[:, 1:], tokens.new_full((1, 1), IGNORE)], 1)
        ours = [
            float(self._run(tokens, labels=labels) / (labels != IGNORE).sum())
            for labels in (shifted, tokens)
        ]
        theirs = float(own.loss) - self._auxiliary_loss(own)
        self._require(
            any(math.isclose(loss, theirs, rel_tol=self.tolerance) for loss in ours),
            f"its own loss is {theirs:.6f} where the cross-entropy of its logits is {ours[0]:.6f}",
        )

    def choose_packing(self) -> None:
        isolates = self.config.data.isolates and self.config.purpose.reads_data
        longest = max(seq_lens(self.config)) if isolates else self.length
        self._require(
            longest <= self.rope_limit,
            "its LongRoPE would give a short document other frequencies beside a long one; try "
            f"data.seq_len={self.rope_limit}, or {WITHOUT_DOCUMENTS}",
        )
        self.shortcuts.packs = True
        self.shortcuts.packs = (
            longest <= self.row_limit
            and self._holds(self._are_apart)
            and (longest <= self.length or self._holds(lambda: self._are_apart_in(longest)))
        )
        if isolates and not self.shortcuts.packs:
            self._require(
                self._are_apart(),
                "its results for packed records differ from those for separate ones; try "
                + WITHOUT_DOCUMENTS,
            )
            self._tell(
                "%s doesn't keep packed documents apart, so each gets a padded row of its own. "
                "That takes more time and memory, the more their lengths differ",
                self.subject,
            )

    def suits_lora_dropout(self) -> None:
        """Its masks are drawn by the sample and the position, which a layer's input must show."""
        shapes = set[torch.Size]()
        with contextlib.ExitStack() as hooks:
            for module in (m for m in self.body.modules() if isinstance(m, AdapterDropout)):
                note = module.register_forward_pre_hook(lambda _, x: shapes.add(x[0].shape[:-1]))
                hooks.enter_context(note)
            self._run(self.text[None])
        keeps_rows = self.shortcuts.packs or not self.config.data.isolates
        self._require(
            keeps_rows and shapes <= {(1, self.length)},
            "its linear layers don't all get a row for each sample, which model.lora.dropout needs "
            "for the same masks on any layout; try model.lora.dropout=0",
        )

    def choose_cache(self) -> None:
        """Prefill two prompts of unequal lengths, and decode a further token of each."""
        rows, ends = [self.text.tolist(), self.other_start.tolist()], [self.length - 1, self.middle]
        expected = self._run(torch.stack([self.text, self.other_start]))[[0, 1], ends]

        def decodes_alike() -> bool:
            cache, pairs = SlotCache(), list(zip(rows, ends, strict=True))
            self._step(cache, [Row(row[:end]) for row, end in pairs])
            found = self._step(cache, [Row([row[end]], end) for row, end in pairs])[:, 0]
            return cache.used and bool(_errors(found, expected).max() <= self.tolerance)

        self.shortcuts.cache = "ours"
        # One long row would change LongRoPE's frequencies for all, and shift the others' places.
        stays_short = self.config.model.positions <= min(self.rope_limit, self.row_limit)
        if stays_short and self._holds(decodes_alike):
            return
        self.shortcuts.cache = "its own"
        # Row by row, each replica would gather the blocks as often as it has rows.
        if not self.regathers and self._holds(decodes_alike):
            return
        self.shortcuts.cache = None
        if self.config.purpose is Purpose.GENERATE or self.config.generate.during_training:
            self._tell("%s decodes without a cache, which is slower", self.subject)

    @contextlib.contextmanager
    def refusing_failures(self) -> Iterator[None]:
        try:
            yield
        except NOT_THE_MODELS:
            raise
        except Exception as error:  # a model's own code may raise anything
            advice = "; try parallel.tp=1" if self.mesh.tp.size > 1 else ""
            raise self._refusal(f"it fails on a short text ({one_line(error)}){advice}") from error

    def _are_apart(self) -> bool:
        """Whether a document gets the same logits alone, and after either of two others."""
        rows = torch.stack([self.text, self.other_start])
        packed = self._run(rows, documents=_two_documents(rows, self.middle))[:, self.middle :]
        alone = self._run(rows[:1, self.middle :])[0]
        leak = SAME_SHAPES_TOLERANCE if self.shortcuts.packs else self.tolerance
        differs = _errors(packed[0], alone).median() > self.tolerance
        return bool(not differs and _errors(*packed).max() <= leak)

    def _are_apart_in(self, length: int) -> bool:
        """Sparse attention and the like begin only in a long row, and may count from its start."""
        row, errors = self._random_tokens(1, length), []
        for start in (self.middle, length - self.middle):
            packed, alone = (
                self.pipeline.run([Batch(fields)], _LastLogits(self.middle)).results[0]
                for fields in (
                    {"tokens": row, "documents": _two_documents(row, start)},
                    {"tokens": row[:, start:]},
                )
            )
            errors.append(_errors(packed, alone).median())
        return bool(max(errors) <= self.tolerance)

    def _random_tokens(self, *shape: int) -> Tensor:
        """The lowest and the highest ids are often special, such as those of padding or images."""
        size, generator = self.config.model.vocabulary, torch.Generator().manual_seed(0)
        ids = torch.randint(size // 4, size // 2 + 1, shape, generator=generator)
        return ids.to(self.mesh.device)

    def _scale_and_cap(self) -> tuple[float, float | None] | None:
        """If the model makes `cap × tanh(scale × z / cap)`, or just `scale × z`, of logits z."""
        width = self.body.tail.out_features
        probe = torch.logspace(
            SMALLEST_PROBE, LARGEST_PROBE, width, base=2, device=self.mesh.device
        )
        probe[1::2] *= -1
        outputs: list[Any] = []

        def project(x: Tensor) -> Tensor:
            return probe.expand(*x.shape[:-1], -1).clone()

        with self._calling(lambda call, tokens, _: call(tokens, project), outputs):
            self._run(self.text[None])
        found = outputs[0].logits[0, 0].float()
        if self.body.tail.bias is not None or found.shape != probe.shape:
            return None
        scale = float(found[0] / probe[0])
        for cap in (None, float(found[-1].abs())):
            fitted = scale * probe if cap is None else cap * torch.tanh(scale * probe / cap)
            if torch.allclose(found, fitted, rtol=SAME_SHAPES_TOLERANCE, atol=0):
                return float(f"{scale:.7g}"), cap
        return None

    def _auxiliary_loss(self, output: Any) -> float:
        if not self.body.statistics:
            return 0.0
        config = self.body.network.config.get_text_config()
        return float(output.aux_loss * config.router_aux_loss_coef)

    def _run(self, tokens: Tensor, **fields: Tensor) -> Tensor:
        """The logits or, with labels, the summed loss."""
        return self._result(Batch({"tokens": tokens, **fields}))

    def _step(self, cache: SlotCache, rows: list[Row]) -> Tensor:
        tokens = torch.from_numpy(padded([row.tokens for row in rows])).to(self.mesh.device)
        starts = tokens.new_tensor([[row.start] for row in rows])
        positions = starts + torch.arange(tokens.size(1), device=tokens.device)
        cache.prepare(Step(rows, 0, [], self.length), positions)
        fields = {} if cache.mask is None else {"positions": positions, "mask": cache.mask}
        return self._result(Batch({"tokens": tokens, **fields}, cache))

    def _result(self, batch: Batch) -> Tensor:
        return self.pipeline.run([batch], _AnyShape()).results[0]

    @contextlib.contextmanager
    def _calling(self, how: Callable[..., Any], outputs: list[Any]) -> Iterator[None]:
        """Inside, `how(call, tokens, project)` calls the network, and `outputs` get its results."""
        call = self.body.call

        def changed(*given: Any) -> Any:
            outputs.append(how(call, *given))
            return outputs[-1]

        vars(self.body)["call"] = changed
        try:
            yield
        finally:
            del vars(self.body)["call"]

    def _holds(self, test: Callable[[], bool]) -> bool:
        """Whether a shortcut passes its `test`. A class that lacks it raises on all ranks."""
        try:
            holds = test()
        except NOT_THE_MODELS:
            raise
        except Exception:
            holds = False
        return self._agreed(holds)

    def _agreed(self, holds: object) -> bool:
        return all(self.mesh.host.all_gather_object(bool(holds)))

    def _require(self, holds: object, problem: str) -> None:
        if not self._agreed(holds):
            raise self._refusal(problem)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self.subject} is refused: {problem}")

    def _tell(self, *message: str) -> None:
        if self.mesh.rank == 0:
            log.warning(*message)


def _two_documents(rows: Tensor, second_start: int) -> Tensor:
    return (torch.arange(rows.size(1), device=rows.device) >= second_start).long().expand_as(rows)


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Each token's largest difference, over the largest value. Some models mask a few ids."""
    found, expected = (x.float().where(x > -1e4, 0) for x in (found, expected))
    return (found - expected).abs().amax(-1).flatten() / expected.abs().max().clamp(min=1e-30)
