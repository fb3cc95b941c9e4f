import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner.config.parallel import ParallelConfig
from runner.distributed.mesh import Mesh
from runner.kernels import cpu
from runner.nn import head
from runner.nn.batch import IGNORE, Batch
from tests.support import on_ranks, tiny_config
from tests.support.kernels import check_loss


@pytest.mark.fast
@pytest.mark.parametrize("onednn", [False, True])
def test_a_loss_in_several_chunks_matches_float64(onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: onednn)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 0)
    check_loss("cpu", head.MIN_CHUNK_TOKENS - 50)


def capped_losses(mesh, config, weight, x, labels):
    layer = head.VocabParallelHead(*weight.shape, mesh, logit_cap=3.0, z_loss=0.1)
    layer.weight = torch.nn.Parameter(weight[layer.ids.start : layer.ids.stop])
    if config.train.compile:
        layer.compile_loss()
    x, batch = x.clone().requires_grad_(), Batch({})
    loss = layer(x, labels, batch)
    results = [loss, batch.records[0][1], *torch.autograd.grad(loss, [x, layer.weight])]
    return [result.detach().numpy() for result in (*results, layer(x, None))]


@pytest.mark.parametrize("setting", ["parallel.tp=2", "train.compile=true"])
def test_the_cap_and_the_z_loss_match_float64(setting):
    torch.manual_seed(0)
    weight, x, labels = torch.randn(51, 8), torch.randn(2, 9, 8), torch.randint(51, (2, 9))
    labels[:, ::4] = IGNORE
    ranks = on_ranks(capped_losses, tiny_config(setting), weight, x, labels)
    found = [*ranks[0][:3], np.concatenate([rank[3] for rank in ranks]), ranks[0][4]]

    leaves = x.double().requires_grad_(), weight.double().requires_grad_()
    logits = 3 * torch.tanh(F.linear(*leaves) / 3)
    valid = labels != IGNORE
    entropy = F.cross_entropy(logits[valid], labels[valid], reduction="sum")
    z_loss = 0.1 * logits[valid].logsumexp(-1).square().sum()
    expected = [entropy, z_loss, *torch.autograd.grad(entropy + z_loss, leaves), logits]
    for ours, exact in zip(found, expected, strict=True):
        assert (torch.tensor(ours) - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.fast
@pytest.mark.parametrize("padded", [False, True])
def test_log_probs_in_several_chunks_match_float64_and_save_no_logits(padded, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 0)
    if padded:  # as on a GPU
        monkeypatch.setattr(head, "_padded", lambda weight: F.pad(weight, (0, 0, 0, 13)))
    torch.manual_seed(0)
    layer = head.VocabParallelHead(51, 8, Mesh(ParallelConfig()), logit_cap=3.0, z_loss=0.1)
    layer.weight = torch.nn.Parameter(torch.randn(51, 8))
    x, labels = torch.randn(3, 200, 8).requires_grad_(), torch.randint(51, (3, 200))
    labels[:, ::7] = IGNORE
    upstream, saved = torch.randn(3, 200), []

    def with_gradients(log_probs):
        return [log_probs, *torch.autograd.grad((log_probs * upstream).sum(), [x, layer.weight])]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = layer(x, labels, log_probs=True)
    assert max(tensor.numel() for tensor in saved) == x.numel()
    logits = 3 * torch.tanh(F.linear(x.double(), layer.weight.double()) / 3)
    expected = -F.cross_entropy(logits.mT, labels, ignore_index=IGNORE, reduction="none")
    for ours, exact in zip(with_gradients(found), with_gradients(expected), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()
