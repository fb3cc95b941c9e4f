"""Raw gradients and their norm against plain PyTorch. Adam and clipping would hide scale errors."""

import pytest
import torch

from tests.support import assemble, on_ranks, tiny_config
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import one_step, uneven_samples


@pytest.mark.parametrize(
    "layout",
    [
        "train.micro_batch=12",
        "parallel.tp=4 clip.norm_type=1",
        "parallel.pp=3 train.micro_batch=12 clip.norm_type=inf",
        "parallel.dp=3 optim.zero=true clip.norm_type=3",
        "parallel.tp=2 parallel.pp=2 parallel.dp=2",
        "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true model.tied=false",
        "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 ddp=local ddp.bucket_mib=0.01",
        "parallel.tp=2 parallel.dp=3 ddp=fsdp train.recompute=true clip.norm_type=200",
        "parallel.pp=2 parallel.dp=2 ddp=fsdp ddp.keep_gathered=true clip.norm_type=1.5",
        "parallel.dp=6 ddp=fsdp ddp.shard_size=3 train.micro_batch=1 train.recompute=selective",
        "parallel.tp=2 parallel.dp=2 parallel.sequence_parallel=true train.recompute=selective",
        "parallel.tp=2 model.vocab_size=50257 train.micro_batch=12 data.seq_len=16",
    ],
)
def test_gradients_and_clipping_match_plain_pytorch(layout):
    config = tiny_config(
        "train.micro_batch=2", "model.init_std=0.2", "clip.max_norm=0.01", *layout.split()
    )
    found, *tensors = zip(*on_ranks(one_step, config), strict=True)
    weights, raw, clipped = map(assemble, tensors)
    samples = uneven_samples(config.model.vocab_size)
    tokens, labels = torch.tensor(samples["tokens"]), torch.tensor(samples["labels"])
    loss, expected = loss_and_gradients(weights, tokens, labels, config.model.heads)
    torch.testing.assert_close(raw, expected, rtol=1e-4, atol=1e-6, check_dtype=False)

    unsplit = {name: torch.zeros_like(grad) for name, grad in expected.items()}
    for name, parameter in unsplit.items():
        parameter.grad = expected[name] * 10  # keeps the 200th powers inside float64
    norm = torch.nn.utils.clip_grad_norm_(unsplit.values(), 0.01, config.clip.norm_type) / 10
    assert all(rank == found[0] for rank in found)
    assert (found[0].loss, found[0].norm) == pytest.approx((loss, norm.item()), rel=1e-5)
    for name, parameter in unsplit.items():
        torch.testing.assert_close(clipped[name], parameter.grad.float(), rtol=1e-4, atol=1e-8)
