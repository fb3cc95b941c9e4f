"""`parallel.dp=auto` outside Slurm."""

import json
import sys

import pytest
import torch
import yaml

from benchmarks.runs import torchrun
from runner import api, process
from runner.__main__ import main
from runner.errors import InputError
from runner.job import ranks_at_hand
from runner.job.ranks_at_hand import with_dp_at_hand
from tests.support import assert_same_run, metrics, tiny, tiny_config, train
from tests.support.launching import environment, finish, runner


def chosen(*overrides):
    return with_dp_at_hand(tiny_config("from_machine=[parallel.dp]", *overrides)).parallel.dp


def have(monkeypatch, cores, gib=64):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(ranks_at_hand, "granted_cores", lambda: cores)
    monkeypatch.setattr(ranks_at_hand, "available_memory", lambda: gib * 2**30)


def recorded(run_dir):
    config = yaml.safe_load((run_dir / "config.yaml").read_text())
    return config["parallel"]["dp"], "parallel.dp" in config["from_machine"]


@pytest.mark.fast
def test_it_takes_what_the_machine_the_layout_and_the_batch_allow(monkeypatch):
    have(monkeypatch, cores=7)
    assert chosen() == 7
    assert chosen("launcher.threads=2") == chosen("parallel.tp=2") == 3
    assert chosen("train.micro_batch=3") == chosen("ddp=fsdp", "ddp.shard_size=4") == 4
    assert chosen("model.moe.experts=3", "parallel.ep=3") == 6
    assert chosen("parallel.tp=4", "parallel.pp=2") == 1
    have(monkeypatch, cores=7, gib=2)
    assert chosen() == 3
    assert chosen("model.hidden=1024") == 1
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert chosen("device=cuda") == 4


@pytest.mark.fast
@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 1", "a/b/memory.max": "9"}),
        (
            "2:cpu,cpuacct:/a\n1:memory:/a",
            {"cpu/a/cpu.cfs_quota_us": "1", "cpu/a/cpu.cfs_period_us": "1"}
            | {"memory/memory.limit_in_bytes": "9"},
        ),
    ],
)
def test_a_cgroups_limits_count(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(process, "CGROUPS", tmp_path)
    monkeypatch.setattr(process, "OWN_CGROUPS", tmp_path / "own")
    assert (process.granted_cores(), process.available_memory()) == (1, 9)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("override", "message"),
    [("parallel.tp=2", "multiples of 2; start 4"), ("train.micro_batch=4", "replica; start 3")],
)
def test_started_ranks_that_it_cannot_use_are_refused(monkeypatch, override, message):
    started = {"RANK": 4, "WORLD_SIZE": 5, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in started.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(InputError, match=message):
        chosen(override)


def test_a_resume_decides_again_until_a_number_is_given(tmp_path, monkeypatch):
    run_dir = tmp_path / "run"
    have(monkeypatch, cores=1)
    train(run_dir, "parallel.dp=auto", "train.stop_at=2")
    assert recorded(run_dir) == (1, True)
    command = [*torchrun(sys.executable, 2), *runner(f"run_dir={run_dir}", "train.stop_at=4")[1:]]
    done = finish(command, tmp_path, environment(tmp_path))
    assert done.returncode == 0, done.stderr
    assert recorded(run_dir) == (2, True)
    assert main([f"run_dir={run_dir}", "train.stop_at=5"]) == 0
    assert recorded(run_dir) == (1, True)
    have(monkeypatch, cores=2)
    assert main([f"run_dir={run_dir}", "parallel.dp=1"]) == 0
    assert recorded(run_dir) == (1, False)
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    assert [row["perf/ranks"] for row in rows] == [1, 1, 2, 2, 1, 1]
    assert_same_run(metrics(run_dir), train(tmp_path / "unbroken"))


def test_the_other_tasks_take_it(tmp_path, monkeypatch, capfd):
    rows, weights = train(tmp_path / "run"), f"checkpoint.load={tmp_path}/run"
    have(monkeypatch, cores=2)
    auto = weights, "parallel.dp=auto", "device=cpu"
    [scores] = api.run(["task=eval", *auto, "eval.batches=1"]).metrics
    assert scores["valid/loss"] == pytest.approx(rows[-1]["valid/loss"], rel=1e-5)
    assert "chose parallel.dp=2" in capfd.readouterr().out
    assert main(["task=export", *auto, f"export.out={tmp_path}/out"]) == 0
    assert api.load(tmp_path / "run", auto[1:]).config.parallel.dp == 1
    assert main(tiny("task=plan", "parallel.dp=auto", "plan.devices=2", "plan.top=99")) == 0
    assert "chose parallel.dp" not in capfd.readouterr().out
