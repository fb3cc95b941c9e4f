"""A run that is resized is one run, with its sizes and the hours of all its starts."""

import json
import shutil
import time

import pytest

from runner.__main__ import main
from runner.tracking import starts
from runner.tracking.metrics import read_metrics
from runner.tracking.starts import StartRecord, read_starts
from tests.support import train


def shown(capfd, run):
    """The status, and the report."""
    assert main(["task=report", f"run_dir={run}"]) == 0
    capfd.readouterr()
    assert main(["task=status", f"run_dir={run}"]) == 0
    return capfd.readouterr().out, (run / "report.html").read_text()


def test_a_resized_run_is_one_run_with_the_hours_of_its_lost_steps(
    tmp_path, server, capfd, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    run, began = tmp_path / "run", time.monotonic()
    keys = "model.layers=1", "train.global_batch=5", "wandb.wait_s=120"
    train(run, *keys, "train.stop_at=2")
    assert "perf/ranks" not in shown(capfd, run)[1], "it has had only one size"
    shutil.copytree(run / "checkpoints", tmp_path / "saved", symlinks=True)
    train(run, *keys, "parallel.dp=3", "train.stop_at=4")
    lost = list(read_metrics(run))[-1]
    shutil.rmtree(run / "checkpoints")  # as if that start had failed before it saved
    shutil.copytree(tmp_path / "saved", run / "checkpoints", symlinks=True)
    train(run, *keys, "parallel.dp=2")
    elapsed = time.monotonic() - began
    assert capfd.readouterr().err == ""

    rows, found = list(read_metrics(run)), read_starts(run)
    assert [row["perf/ranks"] for row in rows] == [1, 1, 2, 2, 2, 2]
    assert [start[:3] for start in found] == [(0, 1, 0), (2, 3, 0), (2, 2, 0)]
    assert sum(row["perf/step_s"] for row in rows) < sum(start.seconds for start in found) < elapsed
    assert rows[1]["perf/rank_hours"] < lost["perf/rank_hours"] < rows[2]["perf/rank_hours"]
    status, report = shown(capfd, run)
    assert "1 finished" in status and "resized  run: 1→3→2 ranks, 0.0" in status
    assert "1→3→2 ranks, 0.0" in report and "perf/ranks" in report and "GPU-hours" not in report

    assert len({variables["name"] for variables in server.runs if variables.get("name")}) == 1
    assert [row["perf/ranks"] for row in server.history] == [1, 1, 3, 3, 2, 2, 2, 2]
    assert server.summary["perf/rank_hours"] == rows[-1]["perf/rank_hours"]
    assert json.loads(server.config())["parallel"]["value"]["dp"] == 2


@pytest.mark.fast
def test_a_start_that_hangs_and_is_killed_has_recorded_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr(starts, "REFRESH_S", 0.01)
    (tmp_path / "logs").mkdir()
    (tmp_path / starts.STARTS).write_text('{"step": 0, "ranks": 8, "gpus": 8, "seconds": 450}\n{"s')
    record = StartRecord(tmp_path, step=5, ranks=4, gpus=2, began=time.monotonic() - 1800)
    deadline = time.monotonic() + 60
    while read_starts(tmp_path)[-1].seconds < 1800.1:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert record.update() == {"perf/gpu_hours": pytest.approx(2, abs=0.05)}
    record.close()
    assert [start[:3] for start in read_starts(tmp_path)] == [(0, 8, 8), (5, 4, 2)]


@pytest.mark.fast
def test_a_file_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / starts.STARTS).mkdir(parents=True)
    record = StartRecord(tmp_path, step=0, ranks=2, gpus=0, began=time.monotonic() - 3600)
    assert record.update() == {"perf/rank_hours": pytest.approx(2, abs=0.05)}
    record.close()
