"""The layouts that a plan considers, against what `task=train` accepts."""

import itertools
import math
import re

import pytest
import yaml

from runner.__main__ import main
from runner.config import keys
from runner.config.request import Request
from runner.tasks import train
from runner.tools.plan.layouts import legal_configs
from tests.support import refusal, tiny, tiny_config


def grid(config):
    layout = config.parallel
    return layout.tp, layout.pp, layout.dp, layout.ep, layout.virtual_stages


@pytest.mark.fast
@pytest.mark.parametrize(
    "model", ["model.moe.experts=6 model.kv_heads=2", "model=t5 train.rampup=[4,4,40]"]
)
def test_the_layouts_are_exactly_those_that_training_accepts(model):
    config = tiny_config("plan.devices=12", *model.split())
    names = [f"parallel.{name}" for name in ("tp", "pp", "dp", "ep", "virtual_stages")]
    sizes = [1, 2, 3, 4, 6, 12]
    candidates = (
        keys.replace(config, dict(zip(names, values, strict=True)))
        for values in itertools.product(sizes, sizes, sizes, sizes, [1, 2, 3, 4])
        if math.prod(values[:3]) == 12
        and (values[1] > 1 or values[4] == 1)  # training accepts these, but they have no effect
        and (config.model.moe.experts or values[3] == 1)
    )
    accepted = {grid(config) for config in candidates if not any(train.problems(Request(config)))}
    found = legal_configs(Request(config))
    assert {grid(config) for config in found} == accepted != set()
    assert not any(any(train.problems(Request(config))) for config in found)


@pytest.mark.fast
def test_typed_keys_are_held_and_a_presets_are_not():
    config = tiny_config("parallel.tp=2", "parallel.pp=2", "ddp=fsdp", "train.recompute=true")
    found = legal_configs(Request(config, frozenset({"parallel.tp", "ddp"})))
    assert {(config.parallel.tp, config.ddp.name) for config in found} == {(2, "fsdp")}
    assert {config.parallel.pp for config in found} == {1, 2, 4}
    assert {config.train.recompute for config in found} == {False, "selective", True}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("plan.devices=13", "try plan.devices=12 or 14"),
        ("plan.devices=12 parallel.tp=3", "model.heads=4 doesn't divide by parallel.tp=3"),
        ("parallel.tp=2 parallel.pp=2 parallel.dp=3", "2 × 2 × 3, which can't make 8"),
        ("train.micro_batch=5", "doesn't divide by train.micro_batch=5"),
        ("model.heads=5", "model.hidden=32 doesn't divide into model.heads=5"),
        ("plan.devices=131072 parallel.tp=3", "no layout is legal on plan.devices=131072"),
        ("plan.devices=1e9", "plan.devices=1000000000.0: it should be less than"),
    ],
)
def test_with_no_legal_layout_it_says_why(arguments, expected, capfd):
    assert expected in refusal(capfd, *tiny("task=plan", *arguments.split()))


def test_overrides_undo_what_a_preset_chose(capfd, tmp_path):
    (tmp_path / "exp").mkdir()
    preset = "# @package _global_\nddp: {name: fsdp}\ntrain: {recompute: true, micro_batch: 1}\n"
    (tmp_path / "exp" / "mine.yaml").write_text(preset)
    command = ["--config-dir", str(tmp_path), "+exp=mine"]
    assert main([*command, "task=plan", "plan.devices=1"]) == 0
    pasted = re.search(r"1\. (parallel.*)", capfd.readouterr().out)[1].split()
    assert main([*command, *pasted, "--cfg", "job"]) == 0
    shown = yaml.safe_load(capfd.readouterr().out)
    chosen = shown["train"]
    assert (shown["ddp"]["name"], chosen["recompute"], chosen["micro_batch"]) == (
        "torch",
        False,
        24,
    )
