"""The `parallel.*` and `ddp.*` keys, and the order of the ranks."""

import math
from typing import Literal

from runner.config.section import LAUNCH, Count, Needs, Positive, Section, key
from runner.config.task import Purpose

DP = "parallel.dp"


class ParallelConfig(Section):
    tp: Count = key(
        1, "Tensor parallelism: ranks that split each layer's heads, MLP and vocabulary"
    )
    cp: Count = key(
        1,
        "Context parallelism: ranks that each hold a part of every sequence, and gather the keys "
        "and values in attention",
        Needs(
            "whole sequences, not decoding",
            lambda c: c.parallel.cp == 1 or c.purpose is not Purpose.GENERATE,
        ),
    )
    pp: Count = key(
        1, "Pipeline parallelism: ranks that each hold some of the layers, on a 1F1B schedule"
    )
    # A request takes `auto` too, and holds it as `config/replicas.py` describes.
    dp: Count = key(
        1,
        "Data parallelism: replicas that each take a share of the batch. auto is as many as the "
        "ranks at hand allow, decided at each start",
    )
    ep: Count = key(
        1,
        "Expert parallelism: data-parallel ranks over which the experts are spread",
        Needs(
            "model.moe.experts above 0",
            lambda c: (
                c.parallel.ep == 1 or c.model.moe.experts or c.model.provider or c.objective.teacher
            ),
        ),
    )
    virtual_stages: Count = key(
        1, "Interleaved stages on each pipeline rank. More shrink the bubble and add traffic"
    )
    sequence_parallel: bool = key(
        False,
        "Split the sequence over the tp ranks outside attention and the MLP",
        Needs("whole sequences, not decoding", lambda c: c.purpose is not Purpose.GENERATE),
    )
    split_rank: Count | None = key(
        None,
        "The first decoder stage of an encoder-decoder model. By default stages are balanced by "
        "cost",
        Needs("model=t5", lambda c: c.model.encoder_decoder or c.model.provider),
    )
    timeout_s: Positive = key(1800.0, "How long a collective may wait for another rank", LAUNCH)
    connect_timeout_s: Positive = key(
        300.0, "How long setting up one communicator may take", LAUNCH
    )

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis of the mesh, from the one that varies fastest with the rank.

        The data-parallel axis is made of two: `ep`, and `expert_dp`, along which experts repeat.
        """
        expert_dp = self.dp // self.ep
        return {"tp": self.tp, "cp": self.cp, "ep": self.ep, "expert_dp": expert_dp, "pp": self.pp}

    @property
    def world_size(self) -> int:
        return self.replica_size * self.dp

    @property
    def replica_size(self) -> int:
        """The ranks that work on one share of the batch together."""
        return self.tp * self.cp * self.pp

    @property
    def replicas(self) -> int:
        """How many ranks have the same weights, which ZeRO and FSDP shard between them."""
        return self.dp * self.cp

    @property
    def sequence_unit(self) -> int:
        """A rank's number of tokens of a sequence must be a multiple of this."""
        return self.tp if self.sequence_parallel else 1

    @property
    def grid(self) -> dict[str, int]:
        """The sizes whose product is `world_size`, for display: cp only where it is used."""
        sizes = {"tp": self.tp, "cp": self.cp, "pp": self.pp, "dp": self.dp}
        return {axis: size for axis, size in sizes.items() if axis != "cp" or size > 1}

    @property
    def product(self) -> str:
        """For messages: "parallel.tp × pp × dp is 2 × 1 × 4"."""
        return f"parallel.{' × '.join(self.grid)} is {' × '.join(map(str, self.grid.values()))}"

    @property
    def stages(self) -> int:
        """Pipeline stages over all ranks. Without a pipeline there is nothing to interleave."""
        return self.pp * self.virtual_stages if self.pp > 1 else 1

    def stride(self, axis: str) -> int:
        """The distance between two ranks that are neighbours along `axis`, which may be `dp`."""
        first = "ep" if axis == "dp" else axis
        return math.prod(list(self.axes.values())[: list(self.axes).index(first)])

    def size(self, axis: str) -> int:
        return self.dp if axis == "dp" else self.axes[axis]

    def coordinate(self, rank: int, axis: str) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def rank_at(self, **coordinates: int) -> int:
        """The rank with these coordinates, and zero on the other axes."""
        return sum(index * self.stride(axis) for axis, index in coordinates.items())

    def groups_along(self, *axes: str) -> tuple[tuple[int, ...], ...]:
        """All ranks, in groups whose members differ only along `axes`."""
        groups: dict[int, list[int]] = {}
        strides = [(self.stride(axis), self.size(axis)) for axis in axes]
        for rank in range(self.world_size):
            first = rank - sum(rank // stride % size * stride for stride, size in strides)
            groups.setdefault(first, []).append(rank)
        return tuple(map(tuple, groups.values()))


class DdpConfig(Section):
    name: Literal["torch", "local", "fsdp"] = key(
        "torch", "Set by ddp=NAME: torch (PyTorch's DDP), local (our bucketed reducer) or fsdp"
    )
    bucket_mib: Positive = key(
        25.0,
        "The size of the gradient buckets that are reduced in one call. FSDP has buckets for each "
        "layer",
        Needs(
            "ddp=torch, ddp=local or ddp.keep_gathered=true",
            lambda c: c.ddp.name != "fsdp" or c.ddp.keep_gathered,
        ),
    )
    reduce_dtype: Literal["fp32", "bf16", "fp16"] = key(
        "fp32",
        "The dtype in which ddp=local reduces gradients; bf16 and fp16 halve the traffic",
        Needs("ddp=local", lambda c: c.ddp.name == "local"),
    )
    shard_size: Count | None = key(
        None,
        "Under FSDP, shard over this many ranks and replicate over the rest (HSDP). By default "
        "all dp × cp ranks",
        Needs("ddp=fsdp", lambda c: c.ddp.name == "fsdp"),
    )
    keep_gathered: bool = key(
        False,
        "Under FSDP, keep the weights gathered and reduce the gradients once a step. That takes "
        "ZeRO's memory and ZeRO's traffic",
        Needs("ddp=fsdp", lambda c: c.ddp.name == "fsdp"),
    )
