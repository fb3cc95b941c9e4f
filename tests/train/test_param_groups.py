"""`optim.groups` and `optim.options`."""

import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, refusal, tiny, tiny_config, train
from tests.support.steps import PLAIN_UPDATES, my_samples, trainer_of

GROUPS = (
    "optim.groups=[{match: head.output.*, lr_scale: 3}, {match: blocks.0.mlp.*, weight_decay: 2},"
    " {match: blocks.0.*, lr_scale: 0.5, weight_decay: 0}]"
)
OPTIMIZERS = """
import torch

def with_options(groups, config):
    return torch.optim.SGD(groups, config.lr, config.options.get("inertia", 0))

def merged(groups, config):
    return torch.optim.SGD([p for group in groups for p in group["params"]], config.lr)
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "optimizers.py").write_text(OPTIMIZERS)
    return tmp_path / "optimizers.py"


def one_step(mesh, config):
    trainer = Trainer(config, get_model(config, mesh))
    shards, gradients = trainer.model.shards, trainer.backward(my_samples(mesh))
    before, grads = pieces(shards), pieces(shards, lambda shard: shard.grad * gradients.unscale)
    trainer.update(gradients)
    return before, grads, pieces(shards)


def test_the_first_match_wins_on_every_stage_and_under_any_name_of_a_tied_weight():
    layout = "model.layers=2", "parallel.pp=2", "parallel.dp=2", "optim.zero=true"
    config = tiny_config("optim.name=sgd", "optim.lr=0.1", GROUPS, *PLAIN_UPDATES, *layout)
    before, grads, after = map(assemble, zip(*on_ranks(one_step, config), strict=True))
    for name, weight in before.items():
        scale, decay = 1, 0.1 if weight.dim() == 2 else 0
        if name == "embedding.tokens.weight":
            scale = 3
        elif name.startswith("blocks.0."):
            scale, decay = (1, 2) if ".mlp." in name else (0.5, 0)
        expected = weight - 0.1 * scale * (grads[name] + decay * weight)
        torch.testing.assert_close(after[name], expected, rtol=1e-5, atol=1e-8)


@pytest.mark.fast
def test_groups_scale_muons_updates():
    changes = []
    for groups in ("[]", "[{match: '*.up.weight', lr_scale: 0.25}]"):
        trainer = trainer_of("optim.name=muon", f"optim.groups={groups}", *PLAIN_UPDATES)
        before, _, after = (assemble([part]) for part in one_step(trainer.mesh, trainer.config))
        changes.append({name: after[name] - before[name] for name in before})
    changes[0]["blocks.0.mlp.up.weight"] *= 0.25
    torch.testing.assert_close(*changes, rtol=1e-4, atol=2e-8)


@pytest.mark.fast
def test_options_reach_the_optimizer(code):
    def first_group(*overrides):
        return trainer_of(*overrides).optimizer.inner.param_groups[0]

    assert (
        first_group("optim.name=torch.optim:RMSprop", "optim.options={alpha: 0.5}")["alpha"] == 0.5
    )
    own = f"optim.name={code}:with_options", "optim.options={inertia: 0.25}"
    assert first_group(*own)["momentum"] == 0.25


def test_groups_and_options_are_typed_on_the_command_line_and_may_change_at_a_resume(tmp_path):
    run = "optim.name=muon", "model.layers=1", "optim.groups=[{match:*.bias,lr_scale:0}]"
    train(tmp_path, *run, "train.stop_at=2")
    assert len(train(tmp_path, *run, "optim.options.amsgrad=true")) == 6
    assert main(tiny(*run, "task=plan", "plan.devices=2")) == 0


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("optim.groups=[{match:block.0.*}]", "block.0.* matches no parameter"),
        ("optim.groups=[{match:block.0.*}] task=plan", "block.0.* matches no parameter"),
        ("optim.groups=[{match:blocks.*},{match:blocks.0.*}]", "move it up"),
        ("optim.groups=[{match:blocks.*,lr:2}]", "lr is not a key"),
        ("optim.groups=[{lr_scale:2}]", "match is missing"),
        ("optim.groups=[{match:*.bias,lr_scale:2}] optim.name={code}:merged", "merges groups"),
        ("optim.options.amsgard=true", "did you mean amsgrad"),
        ("optim.options.eps=1", "set optim.eps"),
        ("optim.options.momentum=0.9 optim.name=muon", "set optim.muon.momentum"),
        ("optim.options.nesterov=true optim.name=sgd", "Nesterov momentum requires"),
        ("optim.options.inertai=1 optim.name={code}:with_options", "never reads optim.options"),
        ("optim.name=torch.optim:Muon", "use optim.name=muon"),
    ],
)
def test_what_would_have_no_effect_is_refused(overrides, reason, code, tmp_path, capfd):
    typed = [item.replace("{code}", str(code)) for item in overrides.split()]
    message = refusal(capfd, *tiny(f"run_dir={tmp_path}/run", "model.layers=1", *typed))
    assert reason in message
