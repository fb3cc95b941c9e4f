"""Bytes, graphs and host syncs of a training step of Llama 8B in bf16. It needs no GPU."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.traffic import count_step
from runner.config import keys
from runner.config.family import family_named
from runner.config.schema import Config
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.tools.plan.estimate import estimates
from runner.tools.plan.state import OptimizerUsage
from tests.cuda.machine import GpuMachine, real_gpus
from tests.cuda.measuring import syncs_of_a_step
from tests.support import on_ranks, tiny_config

MICRO_BATCHES = 8
LLAMA_8B = {
    "model.layers": 32,
    "model.hidden": 4096,
    "model.heads": 32,
    "model.kv_heads": 8,
    "model.ffn_hidden": 14336,
    "model.vocab_size": 128256,
    "data.seq_len": 8192,
}
Sizes = dict[str, Any]


def llama(sizes: Sizes, changes: dict[str, Any]) -> Config:
    return keys.replace(
        Config(),
        {
            **keys.flatten(family_named("llama").defaults, "model."),
            "model.name": "llama",
            "model.max_positions": sizes["data.seq_len"],
            "precision.name": "bf16",
            "ddp.name": "local",
            "train.micro_batch": 1,
            "train.global_batch": MICRO_BATCHES * changes.get("parallel.dp", 1),
            **sizes,
            **changes,
        },
    )


def parameters(model: Any) -> int:
    return sum(torch.Size(shard.placement.shape).numel() for shard in model.shards)


def memory_traffic(sizes: Sizes) -> dict[str, float]:
    model, traffic, _ = count_step(llama(sizes, {"train.compile": True}))
    return {
        "Casts and accumulation, bytes a weight and micro-batch": (
            traffic.bytes["weights"] / parameters(model) / MICRO_BATCHES
        ),
        "Element-wise and logit traffic after fusion, GB a micro-batch": (
            traffic.bytes["activations"] / MICRO_BATCHES / 1e9
        ),
    }


def zero(sizes: Sizes, dp: int = 512) -> dict[str, float]:
    model, _, sent = count_step(llama(sizes, {"parallel.dp": dp, "optim.zero": True}))
    held = sum(bucket.master.numel() for bucket in model.data_parallel.buckets)  # the same on all
    return {
        f"ZeRO at dp={dp}: bytes sent a parameter and step": sent / parameters(model),
        f"ZeRO at dp={dp}: fullest rank's state over the mean": held * dp / parameters(model),
    }


def fsdp(sizes: Sizes, dp: int = 512) -> dict[str, float]:
    figures = {}
    for name, gathered in (("FSDP", False), ("FSDP kept gathered", True)):
        changes = {"parallel.dp": dp, "ddp.name": "fsdp", "ddp.keep_gathered": gathered}
        model, _, sent = count_step(llama(sizes, changes))
        figure = sent / parameters(model) / MICRO_BATCHES
        figures[f"{name} at dp={dp}: bytes sent a parameter and micro-batch"] = figure
    return figures


def fsdp_memory(sizes: Sizes) -> dict[str, float]:
    figures = {}
    for recompute in (False, "selective"):
        changes = {"parallel.dp": 8, "ddp.name": "fsdp", "train.recompute": recompute}
        config = llama(sizes, changes | {"train.compile": True})
        slots = OptimizerUsage.of(config.optim)
        (estimate,) = estimates([config], byte_tokenizer(), slots)
        name = f"FSDP at dp=8, {keys.spell('train.recompute', recompute)}: GiB by task=plan"
        figures[name] = sum(estimate.memory) / 2**30
    return figures


def graphs(sizes: Sizes, tp: int = 8) -> dict[str, float]:
    changes = {"parallel.tp": tp, "parallel.sequence_parallel": True, "train.compile": True}
    changes |= {"parallel.dp": 2, "optim.zero": True, "train.global_batch": 2}  # as the presets do
    _, traffic, _ = count_step(llama(sizes, changes))
    return {f"Graphs in a compiled block at tp={tp}": traffic.block_graphs}


def expert_syncs(_: Sizes) -> dict[str, float]:
    """Of a small model, on real GPUs if there are two and otherwise on emulated ones."""
    gpus, figures = real_gpus(), {}
    with contextlib.closing(GpuMachine(gpus if len(gpus) > 1 else [])) as machine:
        for ep in (1, 2):
            layout = f"parallel.dp={ep}", f"parallel.ep={ep}", f"train.global_batch={ep}"
            dense = "device=cuda", "precision=bf16", "model=llama", "model.layers=1", *layout
            without, with_experts = (
                len(machine.call(on_ranks, syncs_of_a_step, tiny_config(*dense, *more))[0])
                for more in (["parallel.ep=1"], ["model.moe.experts=4"])
            )
            figures[f"Host syncs for a layer of experts at ep={ep}"] = with_experts - without
    return figures


PARTS: list[Callable[[Sizes], dict[str, float]]] = [
    memory_traffic,
    zero,
    fsdp,
    fsdp_memory,
    graphs,
    expert_syncs,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in PARTS])
    only = parser.parse_args().only
    for part in PARTS:
        if not only or part.__name__ in only:
            for name, figure in part(LLAMA_8B).items():
                print(f"{figure:8.3g}  {name}", flush=True)


if __name__ == "__main__":
    main()
