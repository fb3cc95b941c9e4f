import numpy as np
import pytest
import torch
import torch.nn.functional as F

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
