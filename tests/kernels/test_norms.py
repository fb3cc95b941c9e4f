"""The norms' values against float64, and what they save for backward."""

import pytest
import torch
import torch.nn.functional as F

from runner.kernels.norms import layer_norm, rms_norm

NORMS = {
    "layer": lambda x, weight, bias: layer_norm(x, weight, bias, 1e-5),
    "layer without bias": lambda x, weight, _: layer_norm(x, weight, None, 1e-5),
    "rms": lambda x, weight, _: rms_norm(x, weight, 1e-5),
}
EXACT = {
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
    expected = EXACT[name](*exact)
    found.backward(grad.to(device))
    expected.backward(grad.double())
    rounding = 1e-6 if dtype == torch.float32 else 2**-8
    assert (found.cpu() - expected).norm() < rounding * expected.norm()
    for a, b, tolerance in zip(ours, exact, (rounding, 1e-6, 1e-6), strict=True):
        assert (a.grad is None) == (b.grad is None)
        assert b.grad is None or (a.grad.cpu() - b.grad).norm() < tolerance * b.grad.norm()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_matches_float64_and_saves_only_its_input(name, dtype, compiled):
    check_norm(name, dtype, "cpu", compiled)
