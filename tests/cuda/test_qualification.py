"""`python -m benchmarks.gpu`: a rehearsal of each part, what fails it, and its results file."""

import json
import math
import os
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from benchmarks.gpu import comparisons, wheels, workers
from benchmarks.gpu.checks import checks
from benchmarks.gpu.results import ResultsFile
from benchmarks.gpu.training import train
from runner.config.family import family_names
from tests.support import ROOT, tiny

SETUP = {"gpus": ["H100"], "source": "abc", "rehearsal": False}


@pytest.mark.gpu
def test_a_rehearsal_runs_each_part_and_a_failure_loses_no_other_result(machine, tmp_path):
    out = tmp_path / "results.json"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": machine.gpus[0]}

    def qualify(*arguments):
        how = ["--rehearse"] if machine.emulated else ["--small", "--ranks=2"]
        command = [sys.executable, "-m", "benchmarks.gpu", *how, f"--out={out}", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert out.exists(), done.stderr
        return done, json.loads(out.read_text())

    layout = "layout: small GPT, parallel.pp=2"
    chosen = ("resume, gpt", "decoding, llama, bf16", "without a token", "speed: small GPT", layout)
    done, first = qualify("--rounds=2", *(f"--only={text}" for text in chosen))
    assert done.returncode == 0, done.stdout
    assert first["setup"]["rehearsal"] and "REHEARSAL" in done.stdout
    counts = {part: len(entry["results"]) for part, entry in first["parts"].items()}
    assert counts == {"checks": 3, "speed": 1, "layouts": 1}
    assert all(entry["seconds"] > 0 for entry in first["parts"].values())
    speed = first["parts"]["speed"]["results"]["speed: small GPT"]
    turns = zip(speed["lockstep"]["rounds"], speed["transformers"]["rounds"], strict=True)
    assert speed["ratios"] == pytest.approx([b["step_s"] / a["step_s"] for a, b in turns])
    assert len(speed["ratios"]) == 2
    assert speed["lockstep"]["profile"]["top"][0]["name"][:40] in done.stdout

    diverging = ("--set=optim.lr=1e38", "--set=train.compile=false")
    done, second = qualify("layouts", f"--only={layout}", *diverging)
    assert done.returncode == 1 and "FAILED" in done.stdout
    earlier, failed = second["parts"].pop("layouts")["results"].values()
    assert "was skipped or isn't finite" in failed["error"] and not failed["ok"]
    assert [earlier] == list(first["parts"].pop("layouts")["results"].values())
    assert second == first


def test_a_skipped_step_fails_although_its_loss_is_finite(tmp_path):
    overflowing = ("precision=fp16", "precision.loss_scale.initial=1e30", "train.stop_at=1")
    with pytest.raises(FloatingPointError, match=r"step 1 was skipped .* loss \d"):
        train(tmp_path / "run", *tiny(*overflowing))


def test_a_run_that_differs_from_the_cpus_fails(tmp_path):
    keys = [*tiny("model.layers=1", "train.steps=2")]
    assert comparisons.like_the_cpu(keys, "fp32", [], tmp_path / "same")["ok"]
    assert not comparisons.like_the_cpu(keys, "fp32", ["optim.lr=2e-3"], tmp_path / "other")["ok"]
    assert comparisons.within(math.nan, 1.0) == {"ok": False, "difference": None, "allowed": 1.0}


def test_every_family_is_checked_in_each_precision_and_compiled():
    kinds = ("fp32, one rank", "bf16, one rank", "fp16, one rank", "bf16, compiled")
    wanted = {f"check: {name}, {kind}" for name in (*family_names(), "experts") for kind in kinds}
    assert wanted <= checks(2, small=False).keys()


def hang(pid_file, folder):
    pid_file.write_text(str(subprocess.Popen(["sleep", "60"]).pid))
    time.sleep(60)


def crash(folder):
    os._exit(3)


def succeed(folder):
    return {"ok": True}


def test_a_process_that_hangs_or_crashes_fails_alone(tmp_path):
    works = {"hangs": partial(hang, tmp_path / "pid"), "crashes": crash, "succeeds": succeed}
    assert dict(workers.results_of({"warm": succeed}, 1, 120))["warm"]["ok"]  # the fork server
    results = dict(workers.results_of(works, 2, patience_s=3))
    assert [name for name, result in results.items() if result["ok"]] == ["succeeds"]
    assert "status 3" in results["crashes"]["error"]
    assert "no answer within 3 s" in results["hangs"]["error"]
    assert "in hang" in results["hangs"]["log"]
    child = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.fast
def test_a_result_replaces_only_its_namesake(tmp_path):
    path = tmp_path / "new" / "results.json"
    for part, name, ok in (("checks", "a", False), ("checks", "b", True), ("speed", "c", True)):
        ResultsFile(path, SETUP).add(part, name, {"ok": ok}, 1.0)
    ResultsFile(path, SETUP).add("checks", "a", {"ok": True}, 2.0)
    assert json.loads(path.read_text()) == {
        "format": 2,
        "setup": SETUP,
        "parts": {
            "checks": {"seconds": 2.0, "results": {"a": {"ok": True}, "b": {"ok": True}}},
            "speed": {"seconds": 1.0, "results": {"c": {"ok": True}}},
        },
    }


@pytest.mark.fast
def test_a_file_of_another_setup_or_format_is_set_aside(tmp_path, capsys):
    path = tmp_path / "results.json"
    others = [
        (json.dumps({"format": 2, "setup": SETUP | {"source": "xyz"}}), "differs in source"),
        (json.dumps({"format": 2, "setup": SETUP | {"rehearsal": True}}), "differs in rehearsal"),
        (json.dumps({"format": 1, "check: small GPT": {"ok": True}}), "format 2"),
        ('{"format": 2, "set', "format 2"),
    ]
    for number, (text, reason) in enumerate(others, 1):
        path.write_text(text)
        assert list(ResultsFile(path, SETUP).add("speed", "a", {"ok": True}, 1)["parts"]) == [
            "speed"
        ]
        assert f"{reason}, so it is now {tmp_path}/results.{number}.json" in capsys.readouterr().out
    for number, (text, _) in enumerate(others, 1):
        assert (tmp_path / f"results.{number}.json").read_text() == text


@pytest.mark.fast
def test_the_wheels_follow_pyproject_and_leave_out_pytorch():
    listed = " ".join(wheels.requirements())
    assert "hydra-core" in listed and "fastapi" in listed and "torch" not in listed
