"""The models whose speed is measured, and their data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LEARNING_RATE = 1e-4
BATCHES_OF_DATA = 8


@dataclass(frozen=True)
class Workload:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn_hidden: int
    vocab_size: int
    seq_len: int
    batch: int
    peer_micro_batch: int  # the first that the peer tries. Lockstep takes its default

    def tokens(self) -> NDArray[np.uint32]:
        """Random ids with a text's frequencies, on which an embedding's backward pass depends."""
        weights = 1 / np.arange(1, self.vocab_size + 1)
        count = BATCHES_OF_DATA * self.batch * self.seq_len + 1
        ids = np.random.default_rng(0).choice(self.vocab_size, count, p=weights / weights.sum())
        return ids.astype(np.uint32)

    def overrides(self, folder: Path) -> list[str]:
        """For a compiled run in bf16 on `tokens`, which are written into `folder`."""
        self.tokens().tofile(data := folder / "tokens.bin")
        sizes = ("layers", "hidden", "heads", "kv_heads", "ffn_hidden", "vocab_size")
        return [
            f"model={self.family}",
            "model.tied=true",
            *(["model.activation=gelu_tanh"] if self.family == "gpt" else []),
            *(f"model.{name}={getattr(self, name)}" for name in sizes),
            f"data.path={data}",
            "data.format=uint32",
            f"data.seq_len={self.seq_len}",
            f"train.global_batch={self.batch}",
            f"optim.lr={LEARNING_RATE}",
            "device=cuda",
            "precision=bf16",
            "train.compile=true",
            "checkpoint.every=null",
        ]


WORKLOADS = {
    "GPT-2 124M": Workload("gpt", 12, 768, 12, 12, 3072, 50257, 1024, 256, 64),
    "Llama 1B": Workload("llama", 16, 2048, 32, 8, 8192, 128256, 2048, 32, 8),
}
SMALL = {
    "small GPT": Workload("gpt", 2, 64, 4, 4, 256, 300, 32, 4, 2),
    "small Llama": Workload("llama", 2, 64, 4, 2, 128, 300, 32, 4, 2),
}
