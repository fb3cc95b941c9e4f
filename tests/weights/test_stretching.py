"""Stretching the RoPE of trained weights, and what becomes of that in an export."""

import pytest

from tests.support import refusal, train
from tests.support.exports import export
from tests.support.jobs import job_of

YARN = "model.rope.scaling=yarn", "model.rope.factor=4", "model.max_positions=64"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("run"), "model=llama", "model.layers=1", "train.steps=2")
    return f"checkpoint.load={run}"


def test_a_release_keeps_the_scaling_from_the_checkpoints_own_length(load, tmp_path):
    release = export(tmp_path / "release", load, *YARN, "export.format=release")
    model = job_of(f"checkpoint.load={release}").config.model
    assert (model.rope.scaling, model.rope.factor, model.max_positions) == ("yarn", 4, 64)
    assert model.rope.original_positions == 16


@pytest.mark.parametrize("stretch", [(), YARN])
def test_an_adapter_is_refused_if_its_base_lacks_its_scaling(stretch, load, tmp_path, capfd):
    base = f"model.pretrained={export(tmp_path / 'base', load)}"
    train(tmp_path / "run", base, "model.layers=1", "model.lora.rank=2", "train.steps=2", *stretch)
    peft = f"checkpoint.load={tmp_path / 'run'}", "export.format=peft"
    if stretch:
        assert "RoPE scaling" in refusal(capfd, "task=export", f"export.out={tmp_path}/out", *peft)
    else:
        assert (export(tmp_path / "out", *peft) / "adapter_config.json").exists()
