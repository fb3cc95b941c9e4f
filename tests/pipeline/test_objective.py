"""What an objective can ask of the last layer, and of its pass."""

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.models.blocks import Head
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.train.objectives.base import TrainingObjective
from runner.train.trainer import Trainer
from tests.support import on_ranks, tiny_config
from tests.support.steps import uneven_samples


class SummedLogProbs(TrainingObjective):
    def compute(self, head, batch):
        return -head.log_probs(batch).sum()


def distance_from_the_fused_loss(mesh, config):
    found = []
    for objective in (None, SummedLogProbs(config, mesh)):
        model = get_model(config, mesh)
        step = Trainer(config, model, objective).backward(uneven_samples(257))
        found.append([torch.tensor(step.loss), *(s.grad * step.unscale for s in model.trainable)])
    scale = max(gradient.norm() for gradient in found[0][1:])
    return max(float((a - b).norm() / scale) for a, b in zip(*found, strict=True))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ("parallel.sequence_parallel=true model.lora.rank=2 model.lora.tokens=[3,200]", 1e-5),
        ("train.exact=true train.exact_max_tp=4 train.micro_batch=2", 1e-5),
        ("precision=bf16 model.tied=false", 1e-2),
    ],
)
def test_log_probs_train_like_the_fused_loss(settings, tolerance):
    config = tiny_config("model.layers=1", "parallel.tp=2", *settings.split())
    assert max(on_ranks(distance_from_the_fused_loss, config)) < tolerance


class Doubled(Head):
    def forward(self, x, batch):
        return 2 * super().forward(x, batch)


class Asking(Objective):
    whole_sequences = True

    def __init__(self, question):
        self.compute = question


@pytest.mark.fast
@pytest.mark.parametrize("last_layer", [Head, Doubled])
def test_any_last_layer_answers_as_its_logits_do(last_layer):
    config = tiny_config("model.layers=1")
    model = get_model(config, Mesh(config.parallel), wrap_with_ddp=False)
    model.layers()["head"].__class__ = last_layer
    tokens, labels = torch.randint(257, (2, 2, 16), generator=torch.Generator().manual_seed(0))
    batches = [Batch({"tokens": tokens, "labels": labels})]

    def ask(question):
        return Pipeline(model).run(batches, Asking(question)).results[0]

    logits = ask(lambda head, batch: head.logits(batch))
    expected = logits.log_softmax(-1).gather(2, labels[..., None])[..., 0]
    torch.testing.assert_close(ask(lambda head, batch: head.log_probs(batch)), expected)
    at = ask(lambda head, batch: head.logits_at(batch, torch.tensor([[4], [15]])))
    torch.testing.assert_close(at[:, 0], logits[[0, 1], [4, 15]])
    with pytest.raises(ValueError, match="whole sequences can't be trained on"):
        Pipeline(model).run(batches, Asking(None), loss_scale=1.0)
