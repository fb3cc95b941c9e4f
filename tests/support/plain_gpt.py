"""GPT-2 in plain PyTorch and float64. It shares no code with the product."""

import math

import torch
import torch.nn.functional as F


def loss_and_gradients(weights, tokens, labels, heads):
    w = {name: tensor.double().requires_grad_() for name, tensor in weights.items()}
    loss = F.cross_entropy(gpt_logits(w, tokens, heads).flatten(0, 1), labels.flatten())
    loss.backward()
    return loss.item(), {name: tensor.grad for name, tensor in w.items()}


def gpt_logits(w, tokens, heads):
    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    batch, length = tokens.shape
    future = torch.ones(length, length).triu(1).bool()
    x = w["embedding.tokens.weight"][tokens] + w["embedding.positions"][:length]
    for block in sorted({".".join(name.split(".")[:2]) for name in w if name.startswith("blocks")}):
        y = norm(x, f"{block}.attention_norm")
        q, k, v = (
            linear(y, f"{block}.attention.{part}").view(batch, length, heads, -1)
            for part in ("query", "key", "value")
        )
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(-1))
        mixed = torch.einsum(
            "bhqk,bkhd->bqhd", scores.masked_fill(future, -math.inf).softmax(-1), v
        )
        x = x + linear(mixed.reshape(x.shape), f"{block}.attention.out")
        y = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
        x = x + linear(y * (1 + torch.erf(y / math.sqrt(2))) / 2, f"{block}.mlp.down")
    return norm(x, "head.norm") @ w.get("head.output.weight", w["embedding.tokens.weight"]).T
