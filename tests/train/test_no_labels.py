"""A batch without labels has no loss, and is never shown as one of zero."""

import json

import numpy as np
import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.train.trainer import Trainer
from tests.support import metrics, tiny, tiny_config
from tests.support.steps import uneven_samples


@pytest.mark.fast
def test_a_step_without_labels_moves_nothing():
    config = tiny_config("model.layers=1", "ema.decay=0.5")
    trainer, samples = (
        Trainer(config, get_model(config, Mesh(config.parallel))),
        uneven_samples(257),
    )
    trainer.update(trainer.backward(samples))  # so that there is momentum
    shards, averages = trainer.model.shards, trainer.ema.tensors
    before = [(shard.value.clone(), averages[shard].clone()) for shard in shards]
    row = trainer.update(trainer.backward(samples | {"labels": np.full((12, 16), -100)}))
    assert row["step"] == 2 and "train/loss" not in row
    after = [(shard.value, averages[shard]) for shard in shards]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_prompts_longer_than_the_sequence_are_named_as_the_cause(tmp_path, capfd):
    records = ({"prompt": f"{i} " + "word " * 4000, "completion": "x"} for i in range(40))
    (tmp_path / "long.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = f"data.path={tmp_path}/long.jsonl", "data.split=[8,2,0]", "data.packing=stream"
    assert main(tiny(f"run_dir={tmp_path}/run", *data, "model.layers=1", "train.steps=2")) == 1
    rows = metrics(tmp_path / "run")
    assert [key for row in rows for key in row if key.endswith("loss")] == []
    assert "data.seq_len=16" in "".join(capfd.readouterr())
