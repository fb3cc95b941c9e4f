"""Qwen3.5's delta net beside transformers' PyTorch one, as a layer and in a whole training step.

python -m benchmarks.delta_net [--threads N] [--rounds N] [--only layer|step|length ...]

Both run in one process, in fp32, and take turns. So transformers has our allocator's settings too.
With one thread the times are the process's CPU time, and otherwise the clock's.
"""

import argparse
import functools
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.runs import Figures, in_turns, ratios, show
from runner.assembly import get_model
from runner.config import keys
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.launch.ranks import run_on_ranks
from runner.models.delta_net import DeltaNet
from runner.models.huggingface.conversion import model_from
from runner.nn.batch import Batch
from runner.train.trainer import Trainer

VOCABULARY = 2048
# The hidden size, the key heads, the value heads, their size, and a batch's shape.
SIZES = {
    "small": (128, 4, 4, 32, (8, 256)),
    "grouped": (256, 2, 4, 64, (4, 512)),
    "heads of 128": (512, 4, 4, 128, (1, 2048)),
    "Qwen3.5-0.8B's": (1024, 16, 16, 128, (1, 1024)),
}
LENGTHS = (1024, 2048, 4096, 8192, 16384)


def fields_for(name: str) -> dict[str, object]:
    hidden, key_heads, heads, size, _ = SIZES[name]
    return {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 4,
        "hidden_size": hidden,
        "intermediate_size": hidden * 7 // 2,
        "num_attention_heads": heads // 2,
        "num_key_value_heads": 2,
        "head_dim": 2 * size,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "use_cache": False,
    }


def config_for(name: str, threads: int) -> Config:
    rows, length = SIZES[name][-1]
    model = model_from({"model_type": "qwen3_5_text", **fields_for(name)})
    settings = {"device": "cpu", "precision.name": "fp32", "launcher.threads": threads}
    settings["train.steps"] = 1000
    batch = {"data.seq_len": length, "train.global_batch": rows, "train.micro_batch": rows}
    return keys.replace(Config(), {"model": model.model_dump(), **settings, **batch})


def their_model(name: str) -> nn.Module:
    return transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**fields_for(name)))


def timed(work: Callable[[], object]) -> Figures:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return {"s": clock() - start}


def race(entrants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[Figures]]:
    runs = {name: functools.partial(timed, work) for name, work in entrants.items()}
    in_turns(runs, 1)
    return in_turns(runs, rounds)


def report(
    title: str, ours: Callable[[], object], theirs: Callable[[], object], rounds: int
) -> None:
    results = race({"ours": ours, "theirs": theirs}, rounds)
    show(f"{title}: ours, ms", [1e3 * run["s"] for run in results["ours"]], ".0f")
    show(f"{title}: speed over transformers'", ratios(results, "s", "theirs", "ours"))


def our_layer(config: Config, mesh: Mesh) -> Callable[[Tensor], Tensor]:
    modules = (module for stage in get_model(config, mesh).stages() for module in stage.modules())
    layer = next(module for module in modules if isinstance(module, DeltaNet))
    return functools.partial(layer.requires_grad_(), batch=Batch({}))


def both_passes(layer: Callable[[Tensor], Tensor], *shape: int) -> Callable[[], None]:
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
    return lambda: layer(x).backward(grad)


def saved_bytes(work: Callable[[], object]) -> int:
    """What is saved for backward, without the weights."""
    sizes = {}

    def pack(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        work()
    return sum(sizes.values())


def layer(name: str, rounds: int, config: Config, mesh: Mesh) -> None:
    shape = *SIZES[name][-1], config.model.hidden
    ours = both_passes(our_layer(config, mesh), *shape)
    theirs = both_passes(their_model(name).model.layers[0].linear_attn, *shape)
    report(f"layer, {name}", ours, theirs, rounds)
    show(
        f"layer, {name}: saved bytes over transformers'", [saved_bytes(ours) / saved_bytes(theirs)]
    )


def step(name: str, rounds: int, config: Config, mesh: Mesh) -> None:
    rows, length = SIZES[name][-1]
    text = np.random.default_rng(0).integers(VOCABULARY, size=(rows, length + 1))
    samples = {"tokens": text[:, :-1], "labels": text[:, 1:], "sample_ids": np.arange(rows)}
    trainer, model = Trainer(config, get_model(config, mesh)), their_model(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)  # as its Trainer does

    def theirs() -> None:
        tokens = torch.from_numpy(samples["tokens"])
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    report(f"step, {name}", lambda: trainer.update(trainer.backward(samples)), theirs, rounds)


def length(name: str, rounds: int, config: Config, mesh: Mesh) -> None:
    ours = our_layer(config, mesh)
    works = {f"{n:,}": both_passes(ours, 1, n, config.model.hidden) for n in LENGTHS}
    for n, (label, runs) in zip(LENGTHS, race(works, rounds).items(), strict=True):
        show(f"{name}, {label} tokens: µs a token", [1e6 * run["s"] / n for run in runs], ".1f")
        show(f"{name}, {label} tokens: KiB saved a token", [saved_bytes(works[label]) / n / 1024])


def main() -> None:
    measures = {measure.__name__: measure for measure in (layer, step, length)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    parser.add_argument("--sizes", nargs="+", choices=SIZES)
    options = parser.parse_args()
    for kind in options.only:
        for name in options.sizes or (["heads of 128"] if kind == "length" else SIZES):
            config = config_for(name, options.threads)
            run_on_ranks(functools.partial(measures[kind], name, options.rounds, config), config)


if __name__ == "__main__":
    main()
