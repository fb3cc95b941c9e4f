"""A run that failed says so in its exit status and its state, and names the cause."""

import json
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.checkpoint.finding import saved_steps
from runner.tracking.runs.states import job_states
from tests.support import metrics, refusal, tiny, train

SMALL = ("model.layers=2", "schedule.name=constant")

OWN = """
import math, sys, torch
from runner import api

class Exits(api.Callback):
    def on_step(self, run):
        if run.step == 3:
            sys.exit(0)

class LogsText(api.Callback):
    def on_step(self, run):
        run.log("mine", 1 if run.step < 3 else "three")

class BreaksBlock2(api.Callback):
    def on_start(self, run):
        self.rank = run.model.mesh.replicas.rank
        if layer := run.model.layers().get("blocks.2"):
            layer.register_forward_hook(self.spoil)

class NanOutput(BreaksBlock2):
    def spoil(self, layer, inputs, output):
        return output * (math.nan if self.rank == LAST_REPLICA else 1)

class NanGradient(BreaksBlock2):
    def spoil(self, layer, inputs, output):
        if self.rank == LAST_REPLICA and output.requires_grad:
            return output + (inputs[0] * 0).sqrt()  # zero, with an infinite slope

class NanInValidation(BreaksBlock2):
    def on_start(self, run):
        super().on_start(run)
        self.trained_on = set()

    def spoil(self, layer, inputs, output):
        tokens = str(inputs[1].tokens.tolist())
        if layer.training:
            self.trained_on.add(tokens)
        return output * (1 if tokens in self.trained_on else math.nan)
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN.replace("LAST_REPLICA", "0"))


def failure(capfd, *arguments):
    capfd.readouterr()
    assert main(arguments) == 1
    out, err = capfd.readouterr()
    assert "Finished" not in out and "Traceback" not in err
    return err


def state_of(folder):
    return job_states([Path(folder)])[Path(folder)].state


def test_a_diverged_run_and_all_that_use_it_fail(capfd):
    command = tiny("run_dir=run", *SMALL, "train.steps=8", "optim.lr=1e30")
    cause = "blocks.0 is the first layer whose output is not finite"
    for arguments in (
        command,
        command,
        ["task=eval", "checkpoint.load=run"],
        ["task=export", "checkpoint.load=run", "export.out=out"],
        ["task=export", "checkpoint.load=run", "export.out=out", "export.format=release"],
    ):
        assert cause in failure(capfd, *arguments)
        assert state_of("run") == "failed" and not list(Path().glob("out/*"))


def test_a_diverged_checkpoint_from_the_middle_of_a_run_is_not_scored_or_exported(capfd):
    failure(capfd, *tiny("run_dir=run", *SMALL, "optim.lr=1e30", "checkpoint.every=1"))
    load = "checkpoint.load=run/checkpoints/iter_0000001"
    assert "blocks.0 is the first layer" in failure(capfd, "task=eval", load, "eval.out=out.json")
    assert "too large to square" in failure(capfd, "task=export", load, "export.out=out")
    assert not list(Path().glob("out*.json")) + list(Path().glob("out/*"))


@pytest.mark.parametrize(
    "fatal",
    [
        "optim.lr=1e30",
        "optim.lr=1e15",  # the weights can be squared, but not the activations
        "optim.lr=1e30 model=llama",  # RMSNorm turns overflows into zeros, so the loss is finite
        "optim.lr=1e30 train.steps=9 train.stop_at=5",
    ],
)
def test_a_fatal_last_update_does_not_displace_the_good_checkpoint(fatal, capfd):
    family = [item for item in fatal.split() if item.startswith("model=")]
    run = ("run_dir=run", *SMALL, *family, "checkpoint.keep=1", "data.split=[1,0,0]")
    assert main(tiny(*run, "train.steps=5", "train.stop_at=4")) == 0
    assert "diverged by step 5" in failure(capfd, *tiny(*run, "train.steps=5", *fatal.split()))
    assert metrics("run")[-1]["train/loss"] < 6 and state_of("run") == "failed"
    assert saved_steps(Path("run/checkpoints")) == [5, 4]


def test_the_held_out_part_of_a_file_that_has_changed_is_not_scored(capfd):
    Path("text.txt").write_text("one two three " * 2000)
    train("run", *SMALL, "train.steps=1", "data.path=text.txt")
    Path("text.txt").write_text("one two three " * 1000)
    scoring = ("task=eval", "checkpoint.load=run")
    assert "data.path=text.txt has changed" in refusal(capfd, *scoring)
    assert main([*scoring, "checkpoint.allow_data_change=true"]) == 0
    assert main([*scoring, "data.path=text.txt"]) == 0


def test_a_sweep_fails_with_its_diverged_point(capfd):
    sweep = tiny("run_dir=s", *SMALL, "train.steps=2", "optim.lr=1e30,1e-3")
    assert main(["-m", *sweep]) == 1
    assert "1 of 2 points didn't finish" in capfd.readouterr().err
    states = job_states(path.parent for path in Path("s").glob("*/metrics.jsonl")).values()
    assert {s.config["optim.lr"]: s.state for s in states} == {1e30: "failed", 1e-3: "finished"}


LAYOUTS = [
    "",
    "train.exact=true train.recompute=true",
    "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 ddp=fsdp train.micro_batch=3",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        ("NanOutput", "blocks.2 is the first layer whose output"),
        ("NanGradient", "blocks.2 is the first layer of the backward pass whose gradient"),
    ],
)
def test_the_layer_at_fault_is_named_on_any_layout(layout, callback, cause, capfd):
    Path("own.py").write_text(OWN.replace("LAST_REPLICA", "1" if "dp=2" in layout else "0"))
    run = ("run_dir=run", "train.steps=2", f"callbacks=own.py:{callback}", *layout.split())
    said = failure(capfd, *tiny(*run))
    assert "every step was skipped" in said and cause in said


def test_a_final_validation_loss_must_be_finite(capfd):
    said = failure(capfd, *tiny("run_dir=run", "train.steps=1", "callbacks=own.py:NanInValidation"))
    assert "the final valid/loss is nan: blocks.2 is the first layer" in said
    assert main(["task=eval", "checkpoint.load=run"]) == 0  # the weights are fine


def test_early_overflows_are_harmless_unless_the_run_ends_with_them(capfd):
    run = ("run_dir=run", *SMALL, "precision=fp16", "precision.loss_scale.initial=4e6")
    assert main(tiny(*run, "train.steps=2", "train.stop_at=1")) == 0
    for _ in range(2):
        assert "every step was skipped" in failure(capfd, *tiny(*run, "train.steps=2"))
        assert state_of("run") == "failed"
    rows = train("run", *run[1:], "train.steps=12")
    assert [rows[step]["train/skipped"] for step in (0, 1, -1)] == [True, True, False]
    assert state_of("run") == "finished"


def test_a_callback_that_exits_fails_the_run_which_keeps_its_saves(capfd):
    run = ("run_dir=run", *SMALL, "callbacks=own.py:Exits", "checkpoint.every=2")
    assert "own.py:8 called sys.exit(0)" in failure(capfd, *tiny(*run))
    assert state_of("run") == "failed" and saved_steps(Path("run/checkpoints")) == [2]


def test_bad_input_that_shows_during_training_is_recorded_as_a_failure():
    assert main(tiny("run_dir=run", *SMALL, "callbacks=own.py:LogsText")) == 2
    assert state_of("run") == "failed"


def test_a_refused_command_leaves_the_state_as_it_was():
    train("run", *SMALL, "train.steps=1")
    assert main(tiny("run_dir=run", *SMALL, "optim.name=sgd")) == 2
    assert json.loads(Path("run/jobs/train.outcome.json").read_text())["state"] == "finished"


@pytest.mark.parametrize("layout", ["", "parallel.tp=2"])
def test_verify_blames_a_divergence_on_the_run_and_not_on_the_layout(layout, capfd):
    said = failure(capfd, *tiny("task=verify", *SMALL, "optim.lr=1e30", *layout.split()))
    assert "diverges even in one process" in said and "in step 2, blocks.0 is the first" in said
    assert "layout differs" not in said
