import pytest
import torch

from runner.assembly import get_model
from runner.pipeline.pipeline import P2P
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, tiny_config
from tests.support.plain_gpt import loss_and_gradients
from tests.support.steps import one_step, uneven_samples


@pytest.mark.parametrize(
    ("settings", "last_place"),
    [
        ("precision=bf16", 2**-7),
        ("precision=fp16 precision.loss_scale.initial=1024", 2**-10),
        ("parallel.dp=2 ddp=local ddp.reduce_dtype=bf16", 2**-7),
    ],
)
def test_half_precision_gradients_are_rounded_but_right(settings, last_place):
    _, weights, raw, _ = zip(*on_ranks(one_step, tiny_config(*settings.split())), strict=True)
    samples = {name: torch.tensor(array) for name, array in uneven_samples(257).items()}
    _, expected = loss_and_gradients(assemble(weights), samples["tokens"], samples["labels"], 4)
    found = assemble(raw)
    a, b = (torch.cat([grads[name].flatten() for name in expected]) for grads in (found, expected))
    assert last_place / 20 < (a - b).norm() / b.norm() < last_place


def dtypes(mesh, config):
    sent = set()

    class Watched(P2P):
        def send(self, tensors, *where):
            sent.update(tensor.dtype for tensor in tensors)
            super().send(tensors, *where)

    trainer = Trainer(config, get_model(config, mesh))
    trainer.pipeline.p2p = Watched(mesh)
    trainer.backward(uneven_samples(257))
    return sent, {t.dtype for shard in trainer.model.shards for t in (shard.value, shard.grad)}


def test_traffic_is_half_while_weights_and_gradients_are_fp32():
    config = tiny_config("precision=bf16", "parallel.pp=2")
    assert on_ranks(dtypes, config) == [({torch.bfloat16}, {torch.float32})] * 2
