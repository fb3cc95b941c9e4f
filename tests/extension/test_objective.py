"""An objective that is added in one file: `pair_loss.py`, against plain PyTorch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner import api
from runner.assembly import get_model
from runner.config.timeline import Progress
from runner.data.iterators import DataIterators, Share
from runner.data.preprocessing.corpus import prepare_corpus
from runner.train import objectives
from runner.train.objectives.base import evaluate
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config, train
from tests.support.plain_gpt import gpt_logits
from tests.support.user_code.pair_loss import BETA, PairLoss

TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps. " * 5


def step_and_validation(mesh, config):
    objective = PairLoss(config, mesh)
    trainer = Trainer(config, model := get_model(config, mesh), objective)
    data = DataIterators(
        config,
        prepare_corpus(config.data),
        Progress(),
        Share(mesh.dp.rank, mesh.dp.size),
        format=objective.sample_format(config),
    )
    step = trainer.backward(samples := next(data.train))
    held_out = data.held_out("valid")["valid"]
    return {
        "weights": pieces(model.shards),
        "reference": pieces(objective.reference.model.shards),
        "gradients": pieces(model.trainable, lambda shard: shard.grad * step.unscale),
        "samples": {mesh.dp.rank: samples},
        "train": {"loss": step.loss, "margin": step.statistics["train/margin"]},
        "held_out": [held_out.dataset[index] for index in held_out.positions],
        "valid": evaluate(trainer.pipeline, held_out, trainer.micro_batch, objective),
    }


def plain_figures(weights, reference, samples):
    tokens, labels = (
        torch.tensor(np.concatenate([s[name].reshape(-1, 16) for s in samples]))
        for name in ("tokens", "labels")
    )

    def likelihoods(of):
        logits = gpt_logits(of, tokens, heads=4)
        return -F.cross_entropy(logits.mT, labels, reduction="none").sum(1)

    gains = likelihoods(weights) - likelihoods(reference)
    margins = gains[::2] - gains[1::2]
    return {"loss": -F.logsigmoid(BETA * margins).mean(), "margin": margins.mean()}


@pytest.mark.parametrize(
    "layout", ["", "parallel.tp=2 parallel.pp=2", "parallel.cp=2 parallel.dp=2 ddp=fsdp"]
)
def test_a_pair_loss_with_a_frozen_reference_matches_plain_pytorch(layout, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    config = tiny_config(
        *("model.layers=2", "model.init_std=0.1", "train.global_batch=6", "train.micro_batch=2"),
        *(f"data.path={path}", "data.split=[3,1,0]", *layout.split()),
    )
    ranks = on_ranks(step_and_validation, config)
    weights, reference, gradients = (
        {name: tensor.double() for name, tensor in assemble(r[kind] for r in ranks).items()}
        for kind in ("weights", "reference", "gradients")
    )
    samples = {dp_rank: s for rank in ranks for dp_rank, s in rank["samples"].items()}

    held_out = ranks[0]["held_out"]
    assert len(held_out) == 5  # so the last batch is padded
    valid = {name: x.item() for name, x in plain_figures(weights, reference, held_out).items()}
    train = plain_figures(
        {k: w.requires_grad_() for k, w in weights.items()}, reference, samples.values()
    )
    for rank in ranks:
        assert rank["train"] == pytest.approx({k: x.item() for k, x in train.items()}, rel=1e-4)
        assert rank["valid"] == pytest.approx(valid | {"tokens": 5}, rel=1e-4)
    train["loss"].backward()
    for name, weight in weights.items():
        torch.testing.assert_close(gradients[name], weight.grad, rtol=1e-4, atol=1e-5, msg=name)


class CountingPairLoss(PairLoss):
    """It has state, and logs it."""

    statistics = (*PairLoss.statistics, "train/passes")
    passes = 0

    def compute(self, head, batch):
        self.passes += head.training
        batch.record("train/passes", batch.fields["is_pair"][::2].sum() * self.passes)
        return super().compute(head, batch)

    def save(self, snapshot):
        snapshot.values["passes"] = self.passes

    def restore(self, checkpoint):
        self.passes = checkpoint.manifest.state["passes"]


def test_once_it_is_chosen_it_trains_resumes_and_evaluates(tmp_path, monkeypatch):
    monkeypatch.setattr(objectives, "_objective_class", lambda config: CountingPairLoss)
    (path := tmp_path / "text.txt").write_text(TEXT)
    keys = "model.layers=1", "train.micro_batch=12", f"data.path={path}", "data.split=[3,1,0]"
    train(tmp_path / "run", *keys, "train.stop_at=3")
    rows = train(tmp_path / "run", *keys)
    assert [row["train/passes"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[5]["valid/margin"] > rows[2]["valid/margin"]
    (scores,) = api.run(["task=eval", f"checkpoint.load={tmp_path}/run"]).metrics
    for name in ("valid/loss", "valid/margin"):
        assert scores[name] == pytest.approx(rows[5][name])
