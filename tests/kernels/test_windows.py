"""Sliding windows against a dense mask, in training and in generation."""

import pytest
import torch

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config
from tests.support.attention import LLAMA, gradients, samples_of
from tests.support.windows import CASES, GENERATING, band, check_generation, largest_error


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_a_dense_mask(case):
    assert largest_error("cpu", torch.float32, *case) < 1e-6


def gradients_under_a_band(mesh, config):
    samples = samples_of(16, 4)
    ids = samples.pop("documents")
    samples["mask"] = (ids[:, None, :, None] == ids[:, None, None]) & band(16, 3).numpy()
    model = get_model(config, mesh)
    found = Trainer(config, model).backward(samples)
    return pieces(model.trainable, lambda shard: shard.grad * found.unscale)


@pytest.mark.parametrize(("recompute", "own_mask"), [("selective", False), ("false", True)])
def test_a_models_gradients_match_those_under_a_dense_mask(recompute, own_mask):
    expected = on_ranks(gradients_under_a_band, tiny_config(*LLAMA))
    config = tiny_config(*LLAMA, "model.window=3", f"train.recompute={recompute}")
    found = on_ranks(gradients, config, own_mask)
    torch.testing.assert_close(assemble(found), assemble(expected), rtol=1e-4, atol=1e-6)


def test_no_operator_gets_more_than_a_band():
    keys = "data.seq_len=600", "model.max_positions=600", "model.window=20", "train.global_batch=1"
    config = tiny_config(*LLAMA, *keys, "model.layers=1")
    trainer, samples = Trainer(config, get_model(config, Mesh(config.parallel))), samples_of(600, 1)
    with torch.profiler.profile(record_shapes=True) as profile:  # which sees inside our operator
        trainer.backward({name: samples[name][:1] for name in ("tokens", "labels", "sample_ids")})
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert not [shape for shape in shapes if shape.count(600) > 1]
    kernels = [event for event in profile.events() if "flash_attention_for_cpu" in event.name]
    assert max(event.input_shapes[1][2] for event in kernels) == 128 + 19


@pytest.mark.parametrize("window", [1, 5, 20])
def test_a_cache_of_one_window_gives_the_scores_of_a_whole_pass(window, monkeypatch):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 18)
    config = tiny_config(*GENERATING, f"model.window={window}")
    check_generation(Mesh(config.parallel), config, 1e-4)
