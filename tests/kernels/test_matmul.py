import pytest
import torch
import torch.nn.functional as F

from runner.config.parallel import ParallelConfig
from runner.distributed.mesh import Mesh
from runner.kernels import cpu, matmul
from runner.nn.linear import parallel_linear

pytestmark = pytest.mark.fast


def linear(x, weight, bias):
    return parallel_linear(x, [weight], bias, Mesh(ParallelConfig()), row=False)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(
    ("dtype", "last_place"),
    [(torch.float32, 1e-6), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
)
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(150, 33, 500), (150, 500, 33), (1, 8, 8), (0, 8, 8)]
)
def test_every_kernel_matches_float64(
    onednn, dtype, last_place, tokens, inputs, outputs, monkeypatch
):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: onednn)
    torch.manual_seed(0)
    tensors = [
        torch.randn(2, tokens, inputs).to(dtype),
        torch.randn(outputs, inputs),
        torch.randn(outputs),
    ]
    grad = torch.randn(2, tokens, outputs).to(dtype)

    def results(function, tensors, grad):
        y = function(*(tensor.requires_grad_() for tensor in tensors))
        return [y, *torch.autograd.grad(y, tensors, grad)]

    expected = results(F.linear, [tensor.double() for tensor in tensors], grad.double())
    found = results(linear, tensors, grad)
    assert [tensor.dtype for tensor in found] == [dtype, dtype, torch.float32, torch.float32]
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() <= last_place * exact.norm()


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("dtype", "last_place"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-7)])
def test_weight_gradients_of_uneven_chunks_add_up_in_fp32(onednn, dtype, last_place, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: onednn)
    torch.manual_seed(0)
    grad, x = torch.randn(610, 500).to(dtype), torch.randn(610, 33).to(dtype)
    total = torch.zeros(500, 33)
    for chunk in zip(grad.split(300), x.split(300), strict=True):  # oneDNN skips the short one
        matmul.add_weight_gradient_(total, *chunk)
    exact = grad.double().T @ x.double()
    assert total.dtype == torch.float32
    assert (total - exact).norm() <= last_place * exact.norm()


def test_a_product_reaches_its_out_argument_in_half_precision():
    x, out = torch.arange(6.0).view(2, 3), torch.zeros(2, 2)
    with matmul.autocast(torch.bfloat16, x.device):
        torch.mm(x, x.T, out=out)
    assert out.tolist() == [[5, 14], [14, 50]]


def test_onednn_adds_a_bias_with_gaps(monkeypatch):
    monkeypatch.setattr(cpu, "_suits_onednn", lambda *_: True)
    bias = torch.arange(16.0)[::2]
    assert torch.equal(matmul.matmul(torch.zeros(3, 8), torch.eye(8), bias), bias.expand(3, 8))
