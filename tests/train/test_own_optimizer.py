"""An optimizer of the user's own, or a stock one, does what its settings say."""

import pytest
import torch

from runner.checkpoint.manifest import Manifest
from tests.support import last_checkpoint, refusal, saved_tensors, tiny, train
from tests.support.steps import PLAIN_UPDATES, trainer_of, uneven_samples

OPTIMIZERS = """
import torch

def two_rates(groups, config):
    groups[0]["lr"] = 10 * config.lr
    return torch.optim.SGD(groups, config.lr)

def reordered(groups, config):
    parameters = [p for group in groups for p in group["params"]][::-1]
    return torch.optim.Adam([{"params": parameters[1::2]}, {"params": parameters[::2]}], config.lr)
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "optimizers.py").write_text(OPTIMIZERS)
    return tmp_path / "optimizers.py"


@pytest.mark.fast
def test_each_group_keeps_its_learning_rate(code):
    trainer = trainer_of(f"optim.name={code}:two_rates", "optim.weight_decay=0", *PLAIN_UPDATES)
    before = {shard: shard.value.clone() for shard in trainer.model.shards}
    gradients = trainer.backward(uneven_samples(257))
    raw = {shard: shard.grad * gradients.unscale for shard in before}
    trainer.update(gradients)
    for shard, value in before.items():
        lr = trainer.config.optim.lr * (10 if value.dim() == 2 else 1)
        torch.testing.assert_close(shard.value, value - lr * raw[shard], rtol=1e-6, atol=1e-9)


@pytest.mark.fast
def test_the_schedule_scales_all_groups_alike(code):
    trainer = trainer_of(
        f"optim.name={code}:two_rates", "optim.lr=0.002", "schedule.warmup_steps=2"
    )
    trainer.update(trainer.backward(uneven_samples(257)))
    groups = trainer.optimizer.inner.param_groups
    assert [group["lr"] for group in groups] == pytest.approx([0.01, 0.001])


def test_an_optimizer_that_reorders_its_parameters_resumes_exactly(code, tmp_path):
    run = f"optim.name={code}:reordered", "model.layers=1", "train.steps=4"
    train(tmp_path / "whole", *run)
    train(tmp_path / "parts", *run, "train.stop_at=2")
    train(tmp_path / "parts", *run)
    whole, parts = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_a_stock_optimizer_gets_its_settings_or_refuses_them(tmp_path, capfd):
    trainer = trainer_of("optim.name=torch.optim:Adam", "optim.betas=[0.1,0.2]", "optim.eps=0.5")
    for group in trainer.optimizer.inner.param_groups:
        assert (tuple(group["betas"]), group["eps"]) == ((0.1, 0.2), 0.5)
    run = tiny(f"run_dir={tmp_path}/run", "optim.name=torch.optim:Adagrad", "optim.momentum=0.5")
    assert "takes no optim.momentum" in refusal(capfd, *run)


def test_state_that_cant_be_saved_is_refused_in_the_first_step(tmp_path, capfd):
    run = tiny(f"run_dir={tmp_path}/run", "optim.name=torch.optim:Adafactor", "model.layers=1")
    assert "would depend on the layout" in refusal(capfd, *run)
    assert '"step"' not in "".join(f.read_text() for f in tmp_path.glob("run/metrics.jsonl"))


def stored_without_honoring_settings(run_dir, *keys, **recorded):
    """One step of `keys`, in a checkpoint that says optim.honor_settings=false and `recorded`."""
    train(run_dir, *keys, "train.stop_at=1")
    manifest = Manifest.read(folder := last_checkpoint(run_dir))
    manifest.config |= {"optim.honor_settings": False}
    manifest.config |= {f"optim.{name}": value for name, value in recorded.items()}
    manifest.write(folder)


@pytest.mark.parametrize("name", ["adamw", "CODE:reordered", "CODE:two_rates"])
def test_a_run_that_ignored_groups_rates_resumes_with_them(code, tmp_path, capfd, name):
    run = f"optim.name={name.replace('CODE', str(code))}", "model.layers=1", "train.steps=3"
    train(tmp_path / "whole", *run)
    stored_without_honoring_settings(tmp_path / "old", *run)
    train(tmp_path / "old", *run)
    assert ("has ignored them so far" in capfd.readouterr().err) == (name != "adamw")
    whole, old = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("whole", "old"))
    torch.testing.assert_close(old, whole, rtol=0, atol=0)


def test_a_run_whose_stock_optimizer_ignored_settings_is_told_how_to_go_on(tmp_path, capfd):
    run = "optim.name=torch.optim:RMSprop", "model.layers=1", "train.steps=3"
    whole = train(tmp_path / "whole", *run)
    stored_without_honoring_settings(tmp_path / "old", *run, momentum=0.9, betas=[0.5, 0.5])
    resume = f"run_dir={tmp_path}/old", "optim.momentum=0", "optim.betas=[0.9,0.95]"
    assert f"set {resume[1]}" in refusal(capfd, *resume[:1])
    assert f"set {resume[2]}" in refusal(capfd, *resume[:2])
    assert train(tmp_path / "old", *run, *resume[1:]) == whole
    assert "has trained with its own defaults" in capfd.readouterr().err
