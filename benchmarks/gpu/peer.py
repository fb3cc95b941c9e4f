"""The peer as an entrant: a `transformers` model in a compiled loop, tuned as far as is usual."""

import gc
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
import torch._dynamo
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu import workers
from benchmarks.gpu.training import require_update
from benchmarks.gpu.turns import turns
from benchmarks.gpu.workloads import LEARNING_RATE, Workload

VOCABULARY_MULTIPLE = 64


def take_turns(workload: Workload, folder: Path) -> NoReturn:
    """It reports once when it has compiled, and waits there until the GPU is its own."""
    torch.set_float32_matmul_precision("high")
    model = _model(workload)

    @torch.compile(fullgraph=True, dynamic=False)
    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    _pause_after_compiling()
    micro_batch = workload.peer_micro_batch
    while True:
        try:
            _train(model, loss_of, workload, micro_batch)
        except torch.OutOfMemoryError:
            if micro_batch == 1:
                raise
        micro_batch //= 2
        model.zero_grad()
        gc.collect()


def _model(w: Workload) -> nn.Module:
    import transformers  # only this worker waits for the import

    shared = {
        "vocab_size": -(-w.vocab_size // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE,
        "num_hidden_layers": w.layers,
        "hidden_size": w.hidden,
        "num_attention_heads": w.heads,
        "max_position_embeddings": w.seq_len,
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    if w.family == "gpt":
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(
            n_inner=w.ffn_hidden, activation_function="gelu_pytorch_tanh", **no_dropout, **shared
        )
    else:
        config = transformers.LlamaConfig(
            num_key_value_heads=w.kv_heads, intermediate_size=w.ffn_hidden, **shared
        )
    # Compiled, the stock `sdpa` is given a dense causal mask, which costs it the fastest kernels.
    # Under a name for which no mask is registered, the same function passes `is_causal`.
    attention = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("unmasked", attention)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="unmasked"
        )
    return model.train()


def _pause_after_compiling() -> None:
    """Compiling needs no GPU, so it overlaps other work. The first step does need it alone: there
    Inductor times its kernels' configurations, and the activations take their memory."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    compilations = itertools.count()

    @torch._dynamo.on_compile_end
    def pause(_: object) -> None:
        if next(compilations) == 0:
            workers.report("compiled")


def _train(
    model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], w: Workload, micro_batch: int
) -> None:
    ids = torch.from_numpy(w.tokens().astype("int64")).cuda()
    shape = (-1, w.batch // micro_batch, micro_batch, w.seq_len)
    batches = itertools.cycle(zip(ids[:-1].view(shape), ids[1:].view(shape), strict=True))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    steps = turns({"micro_batch": micro_batch}, w.batch * w.seq_len, optimizer.state.clear)
    for step, _ in enumerate(steps, 1):
        inputs, total = next(batches), 0.0
        for tokens, labels in zip(*inputs, strict=True):
            loss = loss_of(tokens.clone(), labels.clone()) * micro_batch / w.batch
            loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        require_update({"step": step, "train/loss": total.item(), "train/grad_norm": norm.item()})
