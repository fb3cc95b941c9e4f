"""Per-layer memory and traffic of one tp, cp and ep shard of a model, for any pipeline split."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from runner.assembly import get_model
from runner.config.parallel import ParallelConfig
from runner.config.schema import Config
from runner.data.datasets import SampleCounts, provided_datasets
from runner.data.iterators import collate
from runner.data.sample import Samples
from runner.distributed.buckets import BucketParam, members_of
from runner.distributed.mesh import Mesh
from runner.distributed.placement import placement_of
from runner.errors import InputError
from runner.nn.batch import Batch
from runner.nn.context import split_sequences
from runner.nn.layer import cost_of, weight_count
from runner.nn.skips import route_of
from runner.pipeline.stage import Stage
from runner.tokenizers.tokenizer import Tokenizer
from runner.tools.plan.tracing import CountingGroup, Tensors, Usage, ring_share, trace
from runner.train.objectives import objective_of, sample_format_of

Numbers = NDArray[np.float64]
Cuts = tuple[int, ...]  # the number of each stage's first layer, and then the count of layers


class StageProfile(NamedTuple):
    layers: int
    members: list[BucketParam]
    buffer_bytes: int
    tie_passes: dict[Tensor, float]  # how many times its size is sent to all-reduce a tied gradient


class ModelProfile:
    """The last tensor-parallel rank's share, which is the largest where a split is uneven.

    Most layers of a model are alike, so only one of each kind is traced.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        given = config.parallel
        layout = ParallelConfig(
            tp=given.tp,
            cp=given.cp,
            dp=given.ep,
            ep=given.ep,
            sequence_parallel=given.sequence_parallel,
        )
        self._mesh = mesh = Mesh(layout, given.tp - 1, "meta")
        self._groups = CountingGroup(mesh.tp.rank, given.tp), CountingGroup(0, given.ep)
        mesh.tp = replace(mesh.tp, handle=self._groups[0])
        mesh.ep = replace(mesh.ep, handle=self._groups[1])
        config = config.model_copy(update={"parallel": layout})
        (whole,) = model = get_model(config, mesh, wrap_with_ddp=False)
        assert isinstance(whole, Stage)
        self._whole, self._sample = whole, _blank_sample(config, tokenizer)
        self._objective = objective_of(config, model.mesh)
        self._compiled = config.train.compiles_layers
        self.device_type = "cpu" if config.device == "cpu" else "cuda"
        self.layers: Mapping[str, nn.Module] = dict(zip(whole.names, whole.layers, strict=True))
        self.parameters = weight_count(whole)
        _, *others = whole.layers
        self.costs = np.array([0, *(cost_of(layer, config.data.seq_len) for layer in others)])

        self._traced: dict[Hashable, tuple[Usage, Tensors]] = {}
        self._layer_kinds = [
            (
                route_of(layer),
                *map(type, layer.modules()),
                *((placement_of(p), p.requires_grad) for p in layer.parameters()),
            )
            for layer in whole.layers
        ]
        self._parameters = [list(layer.parameters()) for layer in whole.layers]
        saved = (layer.state_dict(keep_vars=True).values() for layer in whole.layers)
        self._buffers = [{t for t in each if not isinstance(t, nn.Parameter)} for each in saved]
        self._body = functools.cache(self._trace_body)
        self._usages = functools.cache(self._extrapolate)

    def stages(self, cuts: Cuts, ranks: int) -> list[StageProfile]:
        """What each stage holds. Each has its own copy of a tied parameter."""
        layers = [self._parameters[start:stop] for start, stop in pairwise(cuts)]
        users: dict[Tensor, list[int]] = defaultdict(list)
        for index, stage in enumerate(layers):
            for tensor in dict.fromkeys(p for layer in stage for p in layer):
                users[tensor].append(index)
        tied = {tensor: stages for tensor, stages in users.items() if len(stages) > 1}
        profiles = []
        for index, (start, stop) in enumerate(pairwise(cuts)):
            passes = {
                tensor: 2 * ring_share(len({s % ranks for s in stages}))
                for tensor, stages in tied.items()
                if index == next((s for s in stages if s % ranks == index % ranks), None)
            }
            members = members_of(layers[index], tied)
            buffers = sum(tensor.nbytes for tensor in set().union(*self._buffers[start:stop]))
            profiles.append(StageProfile(stop - start, members, buffers, passes))
        return profiles

    def usages(self, micro_batch: int, cuts: Cuts) -> Numbers:
        """[layers, the fields of `Usage`]. Bytes grow linearly with the micro-batch.

        The head is the exception, as what it keeps depends on the number of tokens.
        """
        # What a stage receives needs a gradient, even if every layer before it is frozen.
        first, rest = (self._usages(micro_batch, learn) for learn in (False, True))
        return np.concatenate([first[: cuts[1]], rest[cuts[1] :]])

    def _extrapolate(self, micro_batch: int, inputs_learn: bool) -> Numbers:
        (one, small), (two, large) = (self._body(size, inputs_learn) for size in (1, 2))
        inputs = [
            x.new_empty(
                [a + (micro_batch - 1) * (b - a) for a, b in zip(x.shape, y.shape, strict=True)]
            ).requires_grad_(x.requires_grad)
            for x, y in zip(small, large, strict=True)
        ]
        head, _ = self._trace(len(self.layers) - 1, inputs, micro_batch, inputs_learn)
        return np.vstack([one + (micro_batch - 1) * (two - one), head])

    def _trace_body(self, micro_batch: int, inputs_learn: bool) -> tuple[Numbers, Tensors]:
        """The usage of each layer before the head, and the head's inputs."""
        usages = []
        outputs: Tensors = ()
        for index in range(len(self.layers) - 1):
            usage, outputs = self._trace(index, outputs, micro_batch, inputs_learn)
            usages.append(usage)
        return np.array(usages, np.float64), outputs

    def _trace(
        self, index: int, given: Sequence[Tensor], micro_batch: int, inputs_learn: bool
    ) -> tuple[Usage, Tensors]:
        inputs = tuple(
            x.detach().requires_grad_(x.requires_grad or (inputs_learn and x.is_floating_point()))
            for x in given
        )
        shapes = ((x.shape, x.dtype, x.requires_grad) for x in inputs)
        if (facts := (self._layer_kinds[index], micro_batch, *shapes)) not in self._traced:
            fields = {
                name: torch.from_numpy(array.repeat(micro_batch, 0)).to("meta")
                for name, array in self._sample.items()
            }
            self._traced[facts] = trace(
                self._alone(self._whole.names[index]),
                inputs,
                split_sequences(Batch(fields), self._mesh),
                self._objective,
                self._groups,
                self._mesh.cp.size,
                self.device_type,
                compiled=self._compiled and index < len(self.layers) - 1,
            )
        return self._traced[facts]

    def _alone(self, name: str) -> Stage:
        whole = self._whole
        last = name == whole.names[-1]
        return Stage(
            {name: self.layers[name]}, last=last, seed=0, numerics=whole.numerics, dtype=whole.dtype
        )


def _blank_sample(config: Config, tokenizer: Tokenizer) -> Samples:
    """A batch of one, with the fields and shapes of the real ones."""
    format = sample_format_of(config)
    if (sample := format.example(tokenizer)) is not None:
        return collate([sample], [0])
    if (train := next(provided_datasets(config, tokenizer, SampleCounts(1, 1, 1), format))) is None:
        raise InputError(f"data.provider={config.data.provider} gave no training samples")
    return collate(train, [0])
