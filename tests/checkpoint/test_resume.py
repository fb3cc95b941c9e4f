"""Going on from a checkpoint, on the same layout or another."""

import shutil

import pytest
import torch

from runner.__main__ import main
from tests.support import (
    assert_same_run,
    last_checkpoint,
    metrics,
    refusal,
    saved_tensors,
    tiny,
    train,
)

RUN = (
    "train.steps=10",
    "schedule.warmup_steps=4",
    "model.dropout=0.1",
    "ema.decay=0.9",
    "eval.fixed=false",
)


def assert_same_state(run_dir, other):
    tensors = [saved_tensors(last_checkpoint(folder)) for folder in (run_dir, other)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ("model.attention_dropout=0.1", [2, 5, 7]),
        ("parallel.dp=3", [5]),
        ("parallel.cp=2 optim.zero=true model.attention_dropout=0.1", [5]),
        ("parallel.tp=2 parallel.pp=2 train.micro_batch=6", [5]),
        ("parallel.dp=3 ddp=fsdp precision=bf16", [5]),
        ("parallel.dp=3 ddp=local optim.zero=true optim.name=sgd optim.momentum=0.9", [5]),
        (
            "precision=fp16 precision.loss_scale.initial=2097152 precision.loss_scale.window=2",
            range(1, 10),
        ),
    ],
)
def test_stopping_and_resuming_changes_no_bit(settings, stops, tmp_path):
    run = (*RUN, *settings.split())
    unbroken = train(tmp_path / "a", *run)
    for stop in stops:
        assert len(train(tmp_path / "b", *run, f"train.stop_at={stop}")) == stop
    assert train(tmp_path / "b", *run) == unbroken
    assert_same_state(tmp_path / "a", tmp_path / "b")
    assert {row["train/skipped"] for row in unbroken} == (
        {True, False} if "fp16" in settings else {False}
    )


def test_a_run_goes_on_through_any_layouts(tmp_path):
    run = (*RUN, "train.steps=20")
    legs = {
        4: "parallel.tp=2 parallel.pp=2",
        6: "parallel.cp=2 parallel.dp=2 optim.zero=true",
        8: "parallel.dp=2 optim.zero=true",
        12: "parallel.dp=3 ddp=fsdp",
        14: "parallel.cp=3 ddp=fsdp",
        16: "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 ddp=local",
        20: "parallel.dp=1",
    }
    for stop, layout in legs.items():
        rows = train(
            tmp_path / "b", *run, f"train.stop_at={stop}", "checkpoint.keep=null", *layout.split()
        )
    assert_same_run(rows, train(tmp_path / "a", *run))

    def folders(step):
        return sorted(
            p.name for p in (tmp_path / f"b/checkpoints/iter_{step:07d}").glob("mp_rank*")
        )

    assert folders(4) == ["mp_rank_00_000", "mp_rank_00_001", "mp_rank_01_000", "mp_rank_01_001"]
    assert folders(8) == ["mp_rank_00", "mp_rank_00_dp_rank_0001"]
    assert folders(14) == ["mp_rank_00", "mp_rank_00_cp_rank_0001", "mp_rank_00_cp_rank_0002"]
    assert folders(16) == ["mp_rank_00_000", "mp_rank_00_001"]
    assert (tmp_path / "b/checkpoints/latest_checkpointed_iteration.txt").read_text() == "20"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(folder, *RUN, "checkpoint.every=5", "optim.lr=3e-3", "seed=7")
    return folder


@pytest.fixture
def command(saved, tmp_path):
    """The command that goes on with a copy of a finished run."""
    shutil.copytree(saved, tmp_path / "run")
    return lambda *more: tiny(f"run_dir={tmp_path}/run", *RUN, "optim.lr=3e-3", "seed=7", *more)


def test_a_finished_run_says_so_and_changes_nothing(command, tmp_path, capfd):
    before = (tmp_path / "run/metrics.jsonl").read_bytes()
    assert main(command()) == 0
    assert "already finished, at step 10" in capfd.readouterr().out
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == before


def test_a_resume_prints_what_changed(command, capfd):
    assert main(command("train.steps=11", "clip.max_norm=0.5")) == 0
    assert "clip.max_norm=0.5, was 1.0" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("model.hidden=64", "has model.hidden=32"),
        ("model.heads=2", "has model.heads=4"),
        ("optim.name=sgd", "optimizer state is adamw's"),
        ("data.tokenizer=char", "other ids"),
        ("data.seq_len=8", "allow_data_change"),
        ("seed=8", "allow_data_change"),
        pytest.param(f"data.path={__file__}", "allow_data_change", id="data.path"),
    ],
)
def test_a_resume_refuses_what_would_corrupt_the_run(
    change, cause, command, saved, tmp_path, capfd
):
    assert cause in refusal(capfd, *command("train.steps=11", change))
    assert metrics(tmp_path / "run") == metrics(saved)
    assert (tmp_path / "run/config.yaml").read_text() == (saved / "config.yaml").read_text()
    if cause == "allow_data_change":
        assert main(command("train.steps=11", change, "checkpoint.allow_data_change=true")) == 0


def test_a_branch_is_the_same_run_from_there_on(saved, tmp_path):
    branch = [f"run_dir={tmp_path}", f"checkpoint.branch={saved}/checkpoints/iter_0000005"]
    assert main([*branch, "train.stop_at=7"]) == 0
    assert main(branch) == 0
    assert metrics(tmp_path) == metrics(saved)[5:]
    assert_same_state(tmp_path, saved)


@pytest.mark.parametrize("weights", ["model", "ema"])
def test_fine_tuning_starts_a_new_run_from_the_weights(weights, saved, tmp_path):
    command = [f"run_dir={tmp_path}", f"checkpoint.load={saved}", f"checkpoint.weights={weights}"]
    layout = "parallel.tp=2", "parallel.pp=2"
    assert main([*layout, *command, "train.steps=1", "optim.lr=0", "eval.batches=1"]) == 0
    assert [row["step"] for row in metrics(tmp_path)] == [1]
    source, tuned = saved_tensors(last_checkpoint(saved)), saved_tensors(last_checkpoint(tmp_path))
    names = [key.removeprefix("model/") for key in source if key.startswith("model/")]
    assert all(torch.equal(tuned[f"model/{name}"], source[f"{weights}/{name}"]) for name in names)


def test_a_typed_size_must_agree_with_the_weights(saved, capfd):
    assert "has model.layers=4" in refusal(capfd, f"checkpoint.load={saved}", "model.layers=2")
    assert "no such folder" in refusal(capfd, f"checkpoint.load={saved}/missing")


def test_a_branch_into_its_own_run_is_refused(command, saved, capfd):
    branch = f"checkpoint.branch={saved}/checkpoints/iter_0000005"
    assert "choose a new run_dir" in refusal(capfd, *command(branch))


def test_a_provider_may_move_but_not_change(tmp_path, capfd):
    source = "def one(*_): return [dict(tokens=[1] * 16, labels=[1] * 16)], None, None\ntwo = one"
    for folder in ("here", "there"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "own.py").write_text(source)
    run = tmp_path / "run"
    train(run, "train.steps=3", f"data.provider={tmp_path}/here/own.py:one")
    other = tiny(f"run_dir={run}", f"data.provider={tmp_path}/here/own.py:two")
    assert "allow_data_change" in refusal(capfd, *other)
    assert len(train(run, f"data.provider={tmp_path}/there/own.py:one")) == 6
