"""Checks of the norms, the loss and sampling against plain arithmetic, which run on any device."""

import math
import random

import torch
import torch.nn.functional as F

from runner.config.parallel import ParallelConfig
from runner.distributed.mesh import Mesh
from runner.inference.sampling import draw_tokens
from runner.inference.steps import SamplingParams
from runner.kernels.norms import layer_norm, rms_norm
from runner.nn import head
from runner.nn.batch import IGNORE

NORMS = {
    "layer": lambda x, weight, bias: layer_norm(x, weight, bias, 1e-5),
    "layer without bias": lambda x, weight, _: layer_norm(x, weight, None, 1e-5),
    "rms": lambda x, weight, _: rms_norm(x, weight, 1e-5),
}
PLAIN_NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, [64], weight, bias, 1e-5),
    "layer without bias": lambda x, weight, _: F.layer_norm(x, [64], weight, None, 1e-5),
    "rms": lambda x, weight, _: x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight,
}


def check_norm(name, dtype, device, compiled):
    torch.manual_seed(0)
    x, grad = (torch.randn(2, 3, 50, 64) + 0.5).to(dtype)
    inputs = [x.clone(), torch.randn(64), torch.randn(64)]
    norm, saved = NORMS[name], {}
    if compiled:
        norm = torch.compile(norm, backend="aot_eager_decomp_partition", fullgraph=True)

    def save(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    ours = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        found = norm(*ours)
    assert found.dtype == dtype
    assert sum(saved.values()) <= x.nbytes + 2 * 4 * (150 + 64)  # two statistics, two parameters

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = PLAIN_NORMS[name](*exact)
    found.backward(grad.to(device))
    expected.backward(grad.double())
    rounding = 1e-6 if dtype == torch.float32 else 2**-8
    assert (found.cpu() - expected).norm() < rounding * expected.norm()
    for a, b, tolerance in zip(ours, exact, (rounding, 1e-6, 1e-6), strict=True):
        assert (a.grad is None) == (b.grad is None)
        assert b.grad is None or (a.grad.cpu() - b.grad).norm() < tolerance * b.grad.norm()


def check_loss(device, tokens):
    torch.manual_seed(0)
    layer = head.VocabParallelHead(501, 32, Mesh(ParallelConfig()))
    layer.weight = torch.nn.Parameter(torch.randn(501, 32).to(device))
    x = torch.randn(3, tokens, 32).to(device).requires_grad_()
    labels = torch.randint(501, x.shape[:2]).to(device)
    labels[:, ::7] = IGNORE

    def with_gradients(loss):
        return [loss, *torch.autograd.grad(loss / 3, [x, layer.weight])]

    logits = F.linear(x.double(), layer.weight.double()).flatten(0, 1)
    expected = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="sum")
    for ours, exact in zip(with_gradients(layer(x, labels)), with_gradients(expected), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()

    by_token = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="none")
    for ours, exact in ((layer(x, labels, log_probs=True), -by_token), (layer(x, None), logits)):
        assert (ours.view(exact.shape) - exact).norm() <= 1e-5 * exact.norm()


def draw_in_plain_python(logits, draw, device):
    uniform = torch.rand(
        len(logits), generator=torch.Generator(device).manual_seed(draw.seed), device=device
    )
    ranked = sorted(set(range(len(logits))) - set(draw.banned), key=lambda token: -logits[token])
    if draw.temperature == 0:
        return ranked[0]
    weights = {t: math.exp(logits[t] / draw.temperature) for t in ranked[: draw.top_k or None]}
    missing, nucleus = draw.top_p * sum(weights.values()), []
    for token, weight in weights.items():
        if missing > 0 or draw.top_p == 1:
            nucleus.append(token)
        missing -= weight
    noise = (-uniform.log()).tolist()
    return max(nucleus, key=lambda token: weights[token] / noise[token])


def check_mixed_rows(device):
    choose = random.Random(0)
    logits = torch.randn(200, 700, generator=torch.Generator().manual_seed(0)) * 2
    draws = [
        SamplingParams(
            temperature=choose.choice([0.0, 0.5, 1.0, 5.0]),
            top_k=choose.choice([0, 0, 2, 40, 9999]),
            top_p=choose.choice([1.0, 0.3, 0.95]),
            seed=choose.getrandbits(64),
            banned=choose.choice([(), (int(row.argmax()),)]),
        )
        for row in logits
    ]
    expected = [
        draw_in_plain_python(*pair, device) for pair in zip(logits.tolist(), draws, strict=True)
    ]
    assert draw_tokens(logits.to(device), draws).tolist() == expected
