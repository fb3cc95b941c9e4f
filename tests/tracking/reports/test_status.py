import json
import re
import resource
import shutil
import statistics
import subprocess
import sys

import pytest

from runner.__main__ import main
from runner.tracking.runs.records import JobRecords, JobSpec
from tests.support import ROOT, metrics, refusal, tiny, train
from tests.support.run_folders import write_point, write_rows


def status(capfd, run_dir):
    """Each table as its rows by column, and then the whole text."""
    capfd.readouterr()
    assert main(["task=status", f"run_dir={run_dir}"]) == 0
    text = capfd.readouterr().out
    tables = [
        [dict(zip(head.split(), re.split("  +", row.strip()), strict=False)) for row in rows]
        for head, _, *rows in (part.splitlines() for part in text.split("\n\n") if "──" in part)
    ]
    return *tables, text


def test_a_real_sweep(tmp_path, capfd):
    assert main(["-m", *tiny(f"run_dir={tmp_path}", "optim.lr=1e-2,1e-4", "seed=10,9")]) == 0
    points, seeds, _ = status(capfd, tmp_path)
    assert [(p["optim.lr"], p["seed"], p["state"], p["step"], p["restarts"]) for p in points] == [
        (lr, seed, "finished", "6/6", "0") for lr in ("0.0001", "0.01") for seed in ("9", "10")
    ]
    losses = [metrics(folder)[-1]["valid/loss"] for folder in tmp_path.glob("optim.lr-0.01_*")]
    assert {p["valid/loss"] for p in points[2:]} == {f"{loss:.4f}" for loss in losses}
    assert seeds[0]["valid/loss"] == f"{sum(losses) / 2:.4f} ± {statistics.stdev(losses):.4f}"

    for records in tmp_path.glob("*/jobs"):
        shutil.rmtree(records)
    bare, bare_seeds, _ = status(capfd, tmp_path)
    assert {p["state"] for p in bare} == {"finished"} and bare_seeds == seeds


def test_the_sizes_and_gpu_hours_of_resized_seeds_and_of_an_older_run(tmp_path, capfd):
    starts = {
        1: [(64, 64, 3600), (64, 64, 900), (56, 56, 7200), (64, 64, 1800)],
        2: [(ranks, 1, 360) for ranks in (4, 2, 3, 1, 2)],  # they share one GPU
    }
    for seed, dp in ((1, 64), (2, 2), (3, 1)):
        write_point(tmp_path / str(seed), {"seed": seed}, [3, 2, 1])
        records = JobRecords(tmp_path / str(seed), "train")
        spec = records.read(JobSpec)
        records.write(spec.model_copy(update={"config": spec.config | {"parallel.dp": dp}}))
    for seed, own in starts.items():
        lines = [json.dumps({"step": 0, "ranks": r, "gpus": g, "seconds": s}) for r, g, s in own]
        lines[1:1] = ['{"step": 0, "ra', "[]", lines[0].replace("0", "NaN"), "\0\0"]
        (tmp_path / str(seed) / "logs").mkdir()
        (tmp_path / str(seed) / "logs/starts.jsonl").write_text("\n".join(lines))
    points, (seeds,), text = status(capfd, tmp_path)
    assert [(row["ranks"], row["GPU-hours"]) for row in points[:2]] == [
        ("64→56→64", "224"),
        ("4→…→1→2", "0.50"),
    ]
    assert "resized  2: 4→2→3→1→2 ranks, 0.50 GPU-hours" in text and text.count("resized  ") == 2
    assert seeds["seeds"] == "3" and "rank-hours" not in text


def test_unfinished_and_diverged_seeds(tmp_path, capfd):
    write_point(tmp_path / "a1", {"optim.lr": 0.1, "seed": 1}, [5, 4, 1])
    write_point(tmp_path / "a2", {"optim.lr": 0.1, "seed": 2}, [5, 4, 3])
    write_point(tmp_path / "a3", {"optim.lr": 0.1, "seed": 3}, [9], "failed", "rank 1: no memory")
    write_point(tmp_path / "b1", {"optim.lr": 0.01, "seed": 1}, [5, 4, None])
    write_point(tmp_path / "b2", {"optim.lr": 0.01, "seed": 2}, [5, 4, 0.5])
    _, seeds, text = status(capfd, tmp_path)
    assert [(row["optim.lr"], row["seeds"], row["valid/loss"]) for row in seeds] == [
        ("0.1", "2 of 3", "2.0000 ± 1.4142"),
        ("0.01", "2", "nan"),
    ]
    assert "failed  a3: rank 1: no memory" in text


@pytest.mark.parametrize("config", [b"", b"[1]", b"a: [", b"\xff", b"train: {steps: x}\n1: 2"])
@pytest.mark.parametrize("task", ["status", "report"])
def test_damaged_files(tmp_path, capfd, config, task):
    for name in ("torn", "empty"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_bytes(config)
    rows = b'{"step": 1, "train/loss": 2.5, "perf/step_s": null}\n{"step": 2, "train/lo'
    (tmp_path / "torn" / "metrics.jsonl").write_bytes(rows)
    assert main([f"task={task}", f"run_dir={tmp_path}"]) == 0
    said = capfd.readouterr()
    assert ("config.yaml' can't be read" in said.err) != config.startswith(b"train")
    shown = said.out if task == "status" else (tmp_path / "report.html").read_text()
    assert "2.5000" in shown and "empty" in shown


def test_a_job_that_does_not_train_shows_its_task_and_no_step(tmp_path, capfd):
    write_point(tmp_path, {"task": "export"}, [])
    [row], _ = status(capfd, tmp_path)
    assert row == {"task": "export", "state": "finished", "restarts": "0"}


@pytest.mark.parametrize("losses", [[None, None, None], [3.0, 2.0, None]])
def test_steps_without_a_loss(tmp_path, capfd, losses):
    for seed in (1, 2):
        write_point(tmp_path / str(seed), {"seed": seed}, [])
        rows = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses, 1)]
        write_rows(tmp_path / str(seed), [{k: v for k, v in r.items() if v} for r in rows])
    points, _, text = status(capfd, tmp_path)
    assert points[0].get("train/loss") == (losses[1] and "2.0000") and "nan" not in text
    assert main(["task=report", f"run_dir={tmp_path}"]) == 0
    assert ("Training loss" in (tmp_path / "report.html").read_text()) == any(losses)


def test_a_run_that_was_extended_without_a_record_shows_its_new_length(tmp_path, capfd):
    train(tmp_path / "run", "train.steps=3")
    shutil.copytree(tmp_path / "run/jobs", tmp_path / "jobs before")
    train(tmp_path / "run", "train.steps=9", "train.stop_at=5")
    shutil.copytree(tmp_path / "jobs before", tmp_path / "run/jobs", dirs_exist_ok=True)
    [row], _ = status(capfd, tmp_path / "run")
    assert (row["state"], row["step"]) == ("stopped", "5/9")
    (tmp_path / "run/jobs/train.outcome.json").unlink()  # the disk filled up after this
    assert status(capfd, tmp_path / "run")[0][0]["step"] == "5/9"
    (tmp_path / "run/config.yaml").unlink()
    assert status(capfd, tmp_path / "run")[0][0]["step"] == "5"


def test_a_full_disk_under_a_sweeps_records_gives_one_message(tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = [sys.executable, "-B", "-m", "runner", "-m", *tiny(f"run_dir={tmp_path}", "seed=1,2")]
    done = subprocess.run(command, cwd=ROOT, preexec_fn=fill_disk, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and "File too large" in message


def test_text_stays_text(tmp_path, capfd):
    name = "[/bold] :smile: \x1b[2J"
    write_point(tmp_path / "a", {"wandb.name": name}, [1], "failed", name)
    *_, text = status(capfd, tmp_path)
    assert text.count("[/bold] :smile: \\x1b[2J") == 3 and "\x1b" not in text


def test_a_folder_without_runs_is_refused(tmp_path, capfd):
    assert "holds no run" in refusal(capfd, "task=status", f"run_dir={tmp_path}")
    assert "is not a folder" in refusal(capfd, "task=report", f"run_dir={tmp_path}/no")
    assert "needs run_dir" in refusal(capfd, "task=status")


def test_neither_torch_nor_wandb_is_imported(tmp_path):
    write_point(tmp_path, {}, [3, 2, 1])
    program = (
        "import sys; from runner.__main__ import main\n"
        "for task in 'status', 'report': assert main([f'task={task}', sys.argv[1]]) == 0\n"
        "assert not {'torch', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, f"run_dir={tmp_path}"], cwd=ROOT, check=True)
