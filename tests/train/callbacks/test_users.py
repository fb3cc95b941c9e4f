"""Users' callbacks log, stop the run, and are checkpointed."""

import shutil
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner import api
from runner.launch.code_snapshot import CodeSnapshot
from tests.support import (
    ROOT,
    USER_CODE,
    last_checkpoint,
    metrics,
    saved_tensors,
    tiny,
    tiny_config,
    train,
)

FILE = USER_CODE / "callbacks.py"
SMALL = ("model.layers=2",)


def using(*names):
    return f"callbacks=[{','.join(f'{FILE}:{name}' for name in names)}]"


def scalars(run_dir):
    """Each tag's (step, value) pairs, as TensorBoard reads them."""
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}


def test_state_resumes_exactly_and_metrics_reach_tensorboard_once(tmp_path):
    keys = (*SMALL, using("Averaging", "Norm"), "tensorboard.enabled=true", "checkpoint.every=2")
    straight = train(tmp_path / "straight", *keys)
    losses = [row["train/loss"] for row in straight]
    assert straight[-1]["mine/mean"] == pytest.approx(sum(losses) / 6)
    assert (straight[-1]["mine/sum"], straight[-1]["mine/calls"]) == (21, 6)
    assert straight[2]["mine/gap"] == straight[2]["valid/loss"] - losses[2]
    saved = saved_tensors(last_checkpoint(tmp_path / "straight"))
    weights = torch.cat([t.flatten() for name, t in saved.items() if name.startswith("model/")])
    assert straight[-1]["mine/norm"] == pytest.approx(weights.norm().item(), rel=1e-4)

    train(run_dir := tmp_path / "resumed", *keys, "train.stop_at=4")
    shutil.rmtree(last_checkpoint(run_dir))  # as after a crash, steps 3 and 4 are replayed
    assert train(run_dir, *keys) == straight
    found = scalars(run_dir)
    for tag in ("train/loss", "valid/loss", "mine/mean"):
        assert found[tag] == [(r["step"], pytest.approx(r[tag])) for r in straight if tag in r]


def test_tensorboard_is_refused_without_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(api.InputError, match=r"lockstep-runner\[tensorboard\]"):
        api.run(tiny(f"run_dir={tmp_path}/run", "tensorboard.enabled=true"))
    assert not (tmp_path / "run").exists()


def test_one_rank_can_log_and_stop_and_keeps_its_own_state(tmp_path, capfd):
    keys = (*SMALL, using("OnTheLastRank", "Averaging"), "parallel.pp=2")
    assert [row["last/calls"] for row in train(tmp_path, *keys)] == [1, 2]
    rows = train(tmp_path, *keys, "train.stop_at=4")
    assert [row["last/calls"] for row in rows] == [1, 2, 3, 4]
    assert "rank 0's" not in capfd.readouterr().err
    assert train(tmp_path, *keys, "parallel.pp=1")[-1]["mine/calls"] == 6
    warnings = capfd.readouterr().err
    assert "OnTheLastRank had different states" in warnings and "Averaging" not in warnings


def test_early_stopping_stops_and_stays_stopped(tmp_path, capfd):
    keys = (*SMALL, "callbacks=early_stopping.py:EarlyStopping", "vars.patience=2", "eval.every=1")
    keys += ("optim.lr=1", "train.steps=30", f"run_dir={tmp_path}")
    command = ["--config-dir", str(ROOT / "examples"), *tiny(*keys)]
    api.run([*command, "train.stop_at=2"])
    losses = [row["valid/loss"] for row in api.run(command).metrics]
    assert len(losses) < 30 and losses.index(min(losses)) == len(losses) - 3
    assert len(api.run(command).metrics) == len(losses)
    assert "no effect" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Unsavable", "state_dict of Unsavable can't be saved .it holds a numpy.random"),
        ("NeedsArguments", "without arguments.*patience"),
        ("Overwrites", "logs train/loss, which the run has already"),
        ("LogsAVector", "'vector'.*takes one number"),
        ("Unrelated", "subclass of runner.api.Callback"),
        ("Missing", "defines no Missing"),
    ],
)
def test_a_faulty_callback_is_refused_before_a_step_is_recorded(name, words, tmp_path):
    with pytest.raises(api.InputError, match=words):
        api.run(tiny(*SMALL, f"run_dir={tmp_path}", using(name)))
    assert not (tmp_path / "metrics.jsonl").exists() or not metrics(tmp_path)


def test_a_callback_cannot_overwrite_the_metric_of_another(tmp_path):
    with pytest.raises(api.InputError, match="logs mine/norm, which the run has already"):
        api.run(tiny(*SMALL, f"run_dir={tmp_path}", using("Norm", "Norm")))


def test_a_state_that_becomes_unsavable_loses_no_training(tmp_path):
    with pytest.raises(api.InputError, match="was saved without it"):
        api.run(tiny(*SMALL, f"run_dir={tmp_path}", using("UnsavableLater"), "checkpoint.every=3"))
    assert last_checkpoint(tmp_path).name.endswith("03") and len(metrics(tmp_path)) == 3


@pytest.mark.fast
def test_a_submitted_job_runs_a_copy_of_its_callbacks(tmp_path):
    config = tiny_config().model_copy(update={"callbacks": [f"{FILE}:Norm", "runner.api:Callback"]})
    snapshot = CodeSnapshot(tmp_path, [config])
    snapshot.write()
    (copy,) = snapshot.folder.glob("user.files/*/callbacks.py")
    assert snapshot.redirections(config) == {"callbacks": [f"{copy}:Norm", "runner.api:Callback"]}
