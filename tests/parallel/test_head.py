import pytest
import torch
import torch.nn.functional as F

from runner.config.parallel import ParallelConfig
from runner.kernels import cpu
from runner.parallel import head
from runner.parallel.batch import IGNORE
from runner.parallel.mesh import Mesh


@pytest.mark.parametrize("onednn", [False, True])
def test_a_loss_in_several_chunks_matches_float64(onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: onednn)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 0)
    torch.manual_seed(0)
    layer = head.VocabParallelHead(501, 32, Mesh(ParallelConfig()))
    layer.weight = torch.nn.Parameter(torch.randn(501, 32))
    x = torch.randn(3, head.MIN_CHUNK_TOKENS - 50, 32, requires_grad=True)
    labels = torch.randint(501, x.shape[:2])
    labels[:, ::7] = IGNORE

    def with_gradients(loss):
        return [loss, *torch.autograd.grad(loss / 3, [x, layer.weight])]

    logits = F.linear(x.double(), layer.weight.double()).flatten(0, 1)
    expected = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="sum")
    for ours, exact in zip(with_gradients(layer(x, labels)), with_gradients(expected), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()
