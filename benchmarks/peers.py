"""The peers' side of `benchmarks.training`. It runs in their environment, and imports none of ours.

Prints one line of JSON: the median step's seconds and the largest rank's peak memory.
"""

import argparse
import ctypes
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

LAYERS, HIDDEN, HEADS, SEQUENCE, VOCABULARY, BATCH = 4, 256, 4, 256, 8192, 16
WARM_UP = 3
ADAMW = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": LAYERS, "n_embd": HIDDEN, "n_head": HEADS, "n_positions": SEQUENCE}
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(
        vocab_size=VOCABULARY, activation_function="gelu", use_cache=False, **sizes, **dropouts
    )
    config.bos_token_id = config.eos_token_id = 0
    return GPT2LMHeadModel(config).train()


def tokens(count):
    return torch.randint(VOCABULARY, (count, SEQUENCE))


def transformers_loop():
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)  # as its Trainer does

    def step():
        batch = tokens(BATCH)
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_engine(model, micro_batch, **settings):
    import deepspeed

    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": 1.0,
    }
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


def deepspeed_zero():
    import deepspeed

    deepspeed.init_distributed("gloo")
    engine = deepspeed_engine(gpt2(), BATCH // 2, zero_optimization={"stage": 1})

    def step():
        batch = tokens(BATCH // 2)
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()

    return step


class Embedding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(VOCABULARY, HIDDEN) * 0.02)
        self.positions = torch.nn.Parameter(torch.randn(SEQUENCE, HIDDEN) * 0.02)

    def forward(self, ids):
        return F.embedding(ids, self.weight) + self.positions


def deepspeed_pipeline():
    import deepspeed
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    deepspeed.init_distributed("gloo")
    body, micro_batch = gpt2().transformer, 2
    head = TiedLayerSpec("tokens", Embedding, forward_fn=lambda tied, x: F.linear(x, tied.weight))
    model = PipelineModule(
        [TiedLayerSpec("tokens", Embedding), *body.h, body.ln_f, head],
        num_stages=2,
        loss_fn=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    )
    engine = deepspeed_engine(model, micro_batch)
    batches = iter(lambda: (tokens(micro_batch), tokens(micro_batch)), None)
    return lambda: engine.train_batch(batches)


def peak_memory_mib():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main():
    peers = (
        transformers_loop,
        deepspeed_zero,
        deepspeed_pipeline,
    )
    by_name = {peer.__name__: peer for peer in peers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=by_name)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--keep-memory", action="store_true", help="use our allocator settings")
    options = parser.parse_args()
    if options.keep_memory:
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
    step, seconds = by_name[options.peer](), []
    for _ in range(options.steps):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    memory = torch.tensor(peak_memory_mib())
    if dist.is_initialized():
        dist.all_reduce(memory, dist.ReduceOp.MAX)
    if os.environ.get("RANK", "0") == "0":
        figures = {"step_s": statistics.median(seconds[WARM_UP:]), "memory_mib": memory.item()}
        print(json.dumps(figures), flush=True)
    if dist.is_initialized():
        dist.barrier()
        os._exit(0)  # under DeepSpeed, the interpreter's own shutdown sometimes aborts


if __name__ == "__main__":
    main()
