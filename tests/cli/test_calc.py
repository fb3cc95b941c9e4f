"""`vars` and `${calc:...}`."""

import json
import math
import time

import pytest
import yaml

from runner.__main__ import main
from runner.cli.calc import calculate
from tests.support import refusal, tiny, train

VALUES = {"vars.width": 96, "model.hidden": -2.5, "model.name": "gpt"}


@pytest.mark.fast
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 + 3 * vars.width ** 2 // 7 % 1000", 2 + 3 * 96**2 // 7 % 1000),
        (" 3e-3 * sqrt(256 / vars.width)", 3e-3 * math.sqrt(256 / 96)),
        ("model.hidden ** 2 - -1", 7.25),
        ("max(2, 64 * ceil(8 / 3 * vars.width / 64), log2(8))", 256),
        ("3 ** 40", 12157665459056928801),
        ("round(2 / 3, 2) + round(7, -10 ** 9)", 0.67),
    ],
)
def test_arithmetic_is_pythons(expression, expected):
    value = calculate(expression, VALUES.get)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("9 ** 9 ** 9 ** 9", "too large"),
        ("10 ** 300 * 10 ** 300", "too large"),
        ("1e308 * 10", "too large"),
        ("1 << 10 ** 12", "isn't allowed"),
        ("2 ^ 3", r"isn't allowed.*\*\*"),
        ("open('file', 'w')", "isn't allowed"),
        ("(1).real", "isn't allowed"),
        ("[1] * 10 ** 12", "isn't allowed"),
        ("'a' * 10 ** 12", "not a number"),
        ("model.name * 2", "model.name is not a number"),
        ("(-8) ** 0.5", "domain|expected"),
        ("1 / 0", "by zero"),
        ("sqrt()", "argument"),
        ("1 +", "can't be parsed"),
        ("-" * 499 + "x", "not a number|can't be parsed"),
        ("1+" * 10**4, "more than 500 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused_at_once(expression, cause):
    started = time.process_time()
    with pytest.raises(ValueError, match=cause):
        calculate(expression, VALUES.get)
    assert time.process_time() - started < 1


def test_expressions_need_no_quotes_on_the_command_line(capfd):
    overrides = [
        *("+exp=ladder", "vars.width=96", "vars.factor=${calc:min(2,3)}"),
        "train.global_batch=${calc:(${vars.width} + 4) * vars.factor}",
        "data.phases=[{at:${calc:1-schedule.decay_share},seq_len:${calc:'2*(data.seq_len)'}}]",
        "generate.prompt=${calc:1+1}",
    ]
    assert main([*overrides, "run_dir=here", "--cfg", "job", "--resolve"]) == 0
    config = yaml.safe_load(capfd.readouterr().out)
    sizes = [config["model"][key] for key in ("hidden", "heads", "layers", "ffn_hidden")]
    assert sizes == [96, 6, 3, 256] and config["train"]["global_batch"] == 200
    assert config["data"]["phases"] == [{"at": 0.8, "seq_len": 128}]
    assert config["generate"]["prompt"] == "${calc:1+1}"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["optim.lr=${calc:1/vars.widht}"], "optim.lr: ${calc:1/vars.widht}: vars.widht has no"),
        (["vars.a=${calc:vars.b+vars.b}", "vars.b=${calc:vars.a}"], "depends on its own result"),
        (["optim.lr='${calc:(1+2)}'"], "parentheses in an interpolation need quotes"),
        (["model.hidden=${calc:10/4}"], "model.hidden=2.5"),
    ],
)
def test_a_bad_expression_is_refused_with_its_key(capfd, overrides, cause):
    assert cause in refusal(capfd, *overrides)


def test_a_resume_computes_again_and_a_misspelt_variable_is_warned_of(tmp_path, capfd):
    keys = "model.layers=1", "optim.lr=${calc:0.16/vars.width}", "schedule.name=constant"
    train(tmp_path, *keys, "vars.width=16", "train.stop_at=3")
    assert "no effect" not in capfd.readouterr().err
    rows = train(tmp_path, *keys, "vars.width=32", "vars.wid=1")
    assert [row["train/lr"] for row in rows[1:]] == [0.01] * 2 + [0.005] * 3
    assert "vars.wid has no effect" in capfd.readouterr().err


def test_a_slurm_job_is_described_by_the_results(tmp_path, capfd):
    keys = "launcher=slurm", "launcher.dry_run=true", f"run_dir={tmp_path}", "vars.hours=2"
    assert main([*tiny(*keys), "launcher.time_min=${calc:60*(vars.hours+1)}"]) == 0
    assert "--time=180" in capfd.readouterr().out


def test_each_point_of_a_sweep_stores_its_own_results(tmp_path):
    keys = "vars.width=16,32", "model.hidden=${vars.width}", "model.layers=1", "train.steps=1"
    lrs = "optim.lr=${calc:min(1,0.16/vars.width)},${calc:2**-12}"
    assert main(["-m", *tiny(f"run_dir={tmp_path}", *keys, lrs)]) == 0
    specs = [json.loads(path.read_text()) for path in tmp_path.glob("*/jobs/train.order.json")]
    stored = {(spec["config"]["model.hidden"], spec["config"]["optim.lr"]) for spec in specs}
    assert stored == {(16, 0.01), (32, 0.005), (16, 2**-12), (32, 2**-12)}
