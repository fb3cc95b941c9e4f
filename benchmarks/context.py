"""What a rank saves for backward under context parallelism, measured on real ranks.

python -m benchmarks.context [--tokens N] [--cp N ...]
"""

import argparse
import functools

import numpy as np
import torch
from torch import Tensor

from runner.assembly import get_model
from runner.config import keys
from runner.config.family import family_named
from runner.config.schema import Config
from runner.distributed.mesh import Mesh
from runner.launch.ranks import run_on_ranks
from runner.train.trainer import Trainer

MODEL = {"name": "llama", "layers": 4, "hidden": 128, "heads": 4, "kv_heads": 2, "vocab_size": 512}


def config_for(tokens: int, cp: int) -> Config:
    return keys.replace(
        Config(),
        {
            "device": "cpu",
            "precision.name": "fp32",
            "model": {**family_named("llama").defaults, **MODEL, "max_positions": tokens},
            "data.seq_len": tokens,
            "train.global_batch": 1,
            "train.steps": 100,
            "parallel.cp": cp,
        },
    )


def saved_bytes(config: Config, mesh: Mesh) -> tuple[int, float]:
    """The most that any rank saves for one sequence, without the weights, and the loss."""
    trainer = Trainer(config, get_model(config, mesh))
    weights = {shard.tensor.untyped_storage() for shard in trainer.model.shards}
    saved = set()

    def pack(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    text = np.random.default_rng(0).integers(512, size=(1, config.data.seq_len + 1))
    samples = {"tokens": text[:, :-1], "labels": text[:, 1:], "sample_ids": np.arange(1)}
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = trainer.backward(samples).loss
    own = sum(storage.nbytes() for storage in saved - weights)
    return max(mesh.host.all_gather_object(own)), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--cp", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()
    print(f"One sequence of {arguments.tokens:,} tokens, through {MODEL['layers']} Llama layers")
    sizes = {}
    for cp in (1, *arguments.cp):
        config = config_for(arguments.tokens, cp)
        sizes[cp], loss = run_on_ranks(functools.partial(saved_bytes, config), config)
        share = sizes[cp] / sizes[1]
        print(f"cp={cp}: {sizes[cp] / 2**20:.1f} MiB saved a rank, {share:.3f}×; loss {loss:.6f}")


if __name__ == "__main__":
    main()
