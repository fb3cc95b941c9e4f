"""Stretching the RoPE of trained weights, and what becomes of that in an export."""

import pytest

from tests.models.on_ranks import job_of
from tests.models.test_export import export
from tests.support import train

pytestmark = pytest.mark.slow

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
def test_an_adapter_warns_of_scaling_that_its_base_lacks(stretch, load, tmp_path, capfd):
    base = f"model.pretrained={export(tmp_path / 'base', load)}"
    train(tmp_path / "run", base, "model.layers=1", "model.lora.rank=2", "train.steps=2", *stretch)
    export(tmp_path / "adapter", f"checkpoint.load={tmp_path / 'run'}", "export.format=peft")
    messages = capfd.readouterr().err
    assert ("which it can't record" in messages) == bool(stretch)
    assert "is stretched from" not in messages
