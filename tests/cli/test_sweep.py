"""Sweeps on this machine. Slurm's share all of this but the running."""

import json
import shlex

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.__main__ import main
from runner.tracking.runs.points import folder_name
from runner.tracking.runs.records import JobRecords, RecordNotWrittenError
from runner.tracking.runs.states import job_states, points_of
from tests.support import metrics, refusal, tiny, train
from tests.support.launching import order, trapped


def sweep(run_dir, *overrides):
    return ["-m", *tiny(f"run_dir={run_dir}", "train.steps=2", "model.layers=1", *overrides)]


def states(run_dir):
    return {folder.name: state for folder, state in job_states(points_of(run_dir)).items()}


def points_run(capfd, arguments):
    capfd.readouterr()
    assert main(arguments) == 0
    lines = capfd.readouterr().out.splitlines()
    return [line.partition(": ")[2] for line in lines if line.startswith("== point")]


def test_a_point_is_the_single_run_with_its_values(tmp_path):
    assert main(sweep(tmp_path / "lrs", "optim.lr=1e-3,3e-4", "ddp=local")) == 0
    assert list(states(tmp_path / "lrs")) == ["optim.lr-0.0003", "optim.lr-0.001"]
    alone = train(tmp_path / "alone", "optim.lr=3e-4", "train.steps=2", "model.layers=1")
    point = tmp_path / "lrs/optim.lr-0.0003"
    assert metrics(point) == alone
    assert states(tmp_path / "lrs")[point.name].loss == alone[-1]["valid/loss"]
    wandb = yaml.safe_load((point / "config.yaml").read_text())["wandb"]
    assert (wandb["group"], wandb["name"]) == ("lrs", "optim.lr=0.0003")


def test_the_same_sweep_runs_only_what_is_new(tmp_path, capfd):
    def run(*overrides):
        return points_run(capfd, sweep(tmp_path, "clip.norm_type=inf", *overrides))

    assert run("optim.lr=1,2") == ["optim.lr=1", "optim.lr=2"]
    assert run("optim.lr=2,1,1") == []
    assert run("optim.lr=1,2,3", "launcher.threads=1") == ["optim.lr=3"]
    assert run("optim.lr=1,2", "seed=1234,7") == ["optim.lr=1 seed=7", "optim.lr=2 seed=7"]
    assert states(tmp_path)["optim.lr-1"].swept == {"optim.lr": 1, "seed": 1234}
    assert run("optim.lr=1,2", "seed=7") == []
    assert len(run("optim.lr=1,2", "train.steps=3")) == 2
    assert len(metrics(tmp_path / "optim.lr-1")) == 3 and len(states(tmp_path)) == 5


def test_finished_points_keep_the_keys_that_they_trained_with(tmp_path, capfd):
    assert main(sweep(tmp_path, "seed=1,2", "optim.lr=0.1")) == 0
    assert main(sweep(tmp_path, "seed=1,2", "optim.lr=0.5", "train.steps=1")) == 0
    assert capfd.readouterr().err.count("keeps its earlier train.steps, optim.lr") == 2
    assert {(s.config["optim.lr"], s.restarts) for s in states(tmp_path).values()} == {(0.1, 0)}
    train(tmp_path, "train.steps=1")  # a run in the sweep's folder doesn't hide the points
    assert list(states(tmp_path)) == [tmp_path.name, "seed-1", "seed-2"]


def test_a_failed_point_leaves_the_others_alone_and_is_tried_again(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path))
    order(tmp_path, "raise")
    arguments = ["-m", *trapped(f"run_dir={tmp_path}/s", "seed=1,2", "train.steps=3")]
    assert main(arguments) == 1
    assert "1 of 2 points didn't finish" in capfd.readouterr().err
    failed, finished = states(tmp_path / "s").values()
    assert (failed.state, failed.cause) == ("failed", "ValueError: the trap has sprung")
    assert finished.state == "finished"
    assert points_run(capfd, arguments) == ["seed=1"]


def test_a_point_whose_end_cant_be_recorded_fails_the_sweep(tmp_path, capfd, monkeypatch):
    write = JobRecords.write

    def on_a_full_disk(self, record):
        if getattr(record, "state", "running") != "running":
            raise RecordNotWrittenError("the disk is full")
        write(self, record)

    monkeypatch.setattr(JobRecords, "write", on_a_full_disk)
    assert main(sweep(tmp_path, "seed=1")) == 1
    assert "the disk is full" in capfd.readouterr().err


def test_illegal_corners_stop_everything_unless_they_may_be_dropped(tmp_path, capfd):
    arguments = sweep(tmp_path / "s", "model.heads=4,5", "model=gpt,nope")
    said = refusal(capfd, *arguments)
    assert "3 of 4 points can't run" in said and "model/nope" in said and "model.heads=5" in said
    assert not (tmp_path / "s").exists()
    assert main([*arguments, "launcher.skip_invalid=true"]) == 0
    assert "dropped model.heads=5 model=gpt" in capfd.readouterr().err
    assert list(states(tmp_path / "s")) == ["model-gpt_model.heads-4"]


def test_a_key_that_applies_at_some_point_gets_no_warning(tmp_path, capfd):
    dry = ("launcher.dry_run=true", "precision.loss_scale.initial=1024")
    assert main(sweep(tmp_path / "s", "precision=bf16,fp16", *dry)) == 0
    assert "no effect" not in capfd.readouterr().err
    assert main(sweep(tmp_path / "s", "precision=bf16,fp32", *dry)) == 0
    assert capfd.readouterr().err.count("no effect") == 1
    assert not (tmp_path / "s").exists()


def test_points_share_a_default_folder_and_can_be_scored_in_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["-m", *tiny("seed=1,2", "train.steps=2")]) == 0
    [run_dir] = (tmp_path / "outputs").iterdir()
    scoring = ("task=eval", "seed=1,2", f"run_dir={run_dir}", "eval.out=${run_dir}/score.json")
    assert main(["-m", *scoring]) == 0
    assert len({path.read_text() for path in run_dir.glob("seed-?/score.json")}) == 2


def test_stop_at_is_a_stop_and_no_failure(tmp_path):
    assert main(sweep(tmp_path, "seed=1,2", "train.stop_at=1")) == 0
    assert {state.state for state in states(tmp_path).values()} == {"stopped"}
    assert main(sweep(tmp_path, "seed=1,2")) == 0
    assert {(s.state, s.restarts) for s in states(tmp_path).values()} == {("finished", 1)}


def test_records_that_cant_be_read_are_named(tmp_path, capfd):
    assert main(arguments := sweep(tmp_path, "seed=1,2")) == 0
    record = tmp_path / "seed-1/jobs/train.order.json"
    record.write_text(json.dumps({"format": 2}))
    assert f"{record} was written by a newer Lockstep" in refusal(capfd, *arguments)
    record.write_text("{")
    assert f"{record} is damaged" in refusal(capfd, *arguments)
    record.unlink()
    assert points_run(capfd, arguments) == ["seed=1"]


def test_optuna_gets_each_points_validation_loss(tmp_path, capfd):
    pytest.importorskip("optuna")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0")
    arguments = sweep(tmp_path, *search, "optim.lr=tag(log, interval(1e-4, 1e-1))")
    assert "launcher.wait=true" in refusal(capfd, *arguments, "launcher=slurm")
    assert main(arguments) == 0
    losses = {
        state.swept["optim.lr"]: metrics(tmp_path / name)[-1]["valid/loss"]
        for name, state in states(tmp_path).items()
    }
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(losses) == 4
    assert losses[found["best_params"]["optim.lr"]] == found["best_value"] == min(losses.values())


def test_a_search_goes_on_past_illegal_points(tmp_path):
    pytest.importorskip("optuna")
    search = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1")
    assert main(sweep(tmp_path, *search, "model.heads=5,4", "launcher.skip_invalid=true")) == 0
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_params"] == {"model.heads": 4}


VALUES = st.text(max_size=300) | st.floats() | st.lists(st.integers(), max_size=3) | st.none()


@pytest.mark.fast
@settings(max_examples=60, derandomize=True, deadline=None)
@given(VALUES)
def test_a_folders_name_can_be_pasted_back(value):
    name = folder_name({"data.path": value})
    [parsed] = OverridesParser.create().parse_overrides([f"run_dir=sweep/{name}"])
    assert parsed.value() == f"sweep/{name}" and shlex.quote(name) == name
    assert len(name) < 255 and "/" not in name
    assert name != folder_name({"data.path": f"{value}/"})
