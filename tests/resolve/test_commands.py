"""Where each setting of a real command comes from."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from runner import api
from runner.__main__ import main
from runner.config import keys
from tests.support import metrics, refusal, tiny, train

RUN = ("checkpoint.every=1", "checkpoint.keep=null", "optim.lr=3e-4", "ema.decay=0.9")

OWN = """
import numpy as np
from torch import nn
from runner import api

def sevens(config, tokenizer, counts):
    samples = [dict.fromkeys(["tokens", "labels"], np.full(16, config.vars.get("id", 7)))] * 64
    return samples, samples, None

class Attention(api.RotaryAttention):
    pass

class Mlp(api.Mlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.options = config.options

    def forward(self, x, batch):
        return super().forward(x, batch) * self.options.get("gain", 1)

def bare(config, mesh):
    embedding = api.Embedding(config, mesh)
    return {"embedding": embedding, "head": api.Head(config, mesh, api.RMSNorm, embedding)}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "exp").mkdir()
    return tmp_path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, *RUN, "model=llama", "diagnostics.every=2")
    return folder


def preset(text):
    Path("exp/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "--config-dir", ".", "+exp=mine"


def recorded(run_dir):
    return keys.flatten(yaml.safe_load(Path(run_dir, "config.yaml").read_text()))


def test_run_dir_alone_resumes_a_run_as_it_was(finished, here):
    train("run", *RUN, "model=llama", "diagnostics.every=2", "train.stop_at=5")
    before = recorded("run")
    assert main(["run_dir=run"]) == 0
    assert metrics("run") == metrics(finished)
    assert recorded("run") == before | {"train.stop_at": None}
    assert len(list(here.glob("run/checkpoints/iter_*"))) == 6


def test_a_run_that_never_saved_starts_again_as_it_was(finished, here):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert main(["run_dir=run"]) == 0
    assert metrics("run") == metrics(finished)


def test_a_preset_wins_even_with_the_default_value(finished):
    usual = preset("optim: {lr: 1.0e-3}\ntrain: {steps: 8}")
    assert main([*usual, f"checkpoint.branch={finished}", "run_dir=branch"]) == 0
    values = recorded("branch")
    assert (values["optim.lr"], values["ema.decay"], values["train.steps"]) == (1e-3, 0.9, 8)
    assert any(key.startswith("layers/") for key in metrics("branch")[-1])


@pytest.mark.parametrize(
    "text, key",
    [
        ("model: {attention: 'own.py:Attention'}", "model.attention="),
        ("defaults: [override /model: gpt]", "model.name=gpt"),
        ("model: {layers: 4, hidden: 128}", "model.hidden=128"),
    ],
)
def test_a_presets_model_must_be_the_weights_own(text, key, finished, capfd):
    message = refusal(capfd, *preset(text), f"checkpoint.load={finished}")
    assert key in message and "from a preset" in message


def test_an_expression_sees_the_inherited_values(finished):
    branch = f"checkpoint.branch={finished}", "run_dir=branch", "train.steps=7"
    assert main([*branch, "schedule.min_lr=${calc:optim.lr/3}"]) == 0
    assert recorded("branch")["schedule.min_lr"] == pytest.approx(1e-4)


def test_values_from_the_environment_stay_marked_through_a_resume(monkeypatch):
    monkeypatch.setenv("OWNER", "someone")
    marked = {"vars.owner": "${oc.env:OWNER}", "wandb.group": "of-${vars.owner}"}
    others = "vars.width=32", "model.hidden=${vars.width}"
    train("run", *(f"{key}={text}" for key, text in marked.items()), *others, "train.stop_at=1")
    monkeypatch.delenv("OWNER")
    assert main(["run_dir=run", "train.stop_at=2"]) == 0
    assert recorded("run")["from_environment"] == marked
    assert recorded("run")["wandb.group"] == "of-someone"


def test_a_used_run_dir_refuses_another_source(finished, here, capfd):
    shutil.copytree(finished, "other")
    train("run", f"checkpoint.load={finished}", "train.steps=1")
    assert "choose a new run_dir" in refusal(capfd, "run_dir=run", "checkpoint.load=other")
    assert "choose a new run_dir" in refusal(capfd, "run_dir=run", "model.pretrained=other")
    assert main(["run_dir=run", f"checkpoint.load={finished}/.", "train.steps=2"]) == 0


def test_a_run_on_its_own_data_isnt_scored_on_other_data_unasked(capfd):
    rows = train("run", "data.provider=own.py:sevens", "vars.id=9")
    assert "no effect" not in "".join(capfd.readouterr())
    scoring = "task=eval", "checkpoint.load=run", "eval.batches=1"
    assert "data.provider=own.py:sevens" in refusal(capfd, *scoring)
    [again] = api.run([*scoring, "data.provider=own.py:sevens"]).metrics
    assert again["valid/loss"] == pytest.approx(rows[-1]["valid/loss"], rel=1e-6)
    assert main([*scoring, "data.provider=null"]) == 0
    assert api.load("run").config.data.provider is None


def test_another_file_is_scored_whole_with_the_runs_settings(here):
    def write(name, count):
        texts = [f"Note {number} of {name}." for number in range(count)]
        lines = (json.dumps({"meta:text": text, "text": "?"}) for text in texts)
        (here / name).write_text("\n".join(lines))
        return sum(len(text) + 1 for text in texts)

    write("train.jsonl", 300)
    tokens = write("notes.jsonl", 200)
    own = "data.text_field='meta:text'", "data.isolate_documents=true"
    rows = train("run", "data.path=train.jsonl", *own)

    def score(*more):
        return api.run(["task=eval", "checkpoint.load=run", *more]).metrics[0]

    found = score("data.path=notes.jsonl")
    assert found["valid/tokens"] == tokens - 1
    assert found == score("data.path=notes.jsonl", *own)
    assert found != score("data.path=notes.jsonl", "data.isolate_documents=false")
    same = score("data.path=./train.jsonl", "eval.batches=1")
    assert same["valid/loss"] == pytest.approx(rows[-1]["valid/loss"], rel=1e-6)


def test_an_exact_run_is_scored_exactly():
    rows = train("run", "train.exact=true", "precision=bf16", "train.steps=2")
    [found] = api.run(["task=eval", "checkpoint.load=run", "eval.batches=1"]).metrics
    assert found["valid/loss"] == rows[-1]["valid/loss"]


@pytest.mark.parametrize(
    "settings, cause",
    [
        ("model.provider=own.py:bare model.attention=own.py:Attention", "model.attention="),
        ("model.provider=own.py:bare model.moe.experts=4", "model.moe.experts=4"),
        ("model.mlp=own.py:Mlp model.options.gian=2", "did you mean gain"),
        ("model.options.gain=2", "model.options.gain has no effect"),
        ("train.freeze=*.mlp.* optim.groups=[{match:'*.mlp.up.*',lr_scale:2}]", "only frozen"),
        ("model.lora.rank=2 optim.groups=[{match:'embedding.*',lr_scale:2}]", "only frozen"),
        ("optim.momentum=0.9", "needs optim.name=sgd"),
        ("model.moe.top_k=1", "needs model.moe.experts"),
        ("data.chat_template_kwargs.who=${oc.env:HOME}", "reaches every export"),
        ("hydra.run.dir=.", "the current folder"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(settings, cause, capfd):
    assert cause in refusal(capfd, *tiny(*settings.split()))


def test_an_option_may_be_read_as_late_as_the_forward_pass():
    assert train("run", "model.mlp=own.py:Mlp", "model.options.gain=2", "train.steps=1")


def test_a_presets_idle_key_is_refused_unless_the_command_switched_it_off(capfd):
    assert "needs optim.name=sgd" in refusal(capfd, *preset("optim: {momentum: 0.9}"))
    sgd = preset("optim: {name: sgd, momentum: 0.9}")
    assert main([*sgd, *tiny("optim.name=adamw", "train.steps=1")]) == 0


@pytest.mark.parametrize("start", ["", "---\n", "\ufeff", "# Mine.\n\n", "%YAML 1.1\n---\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_experiment_file_is_read_as_people_save_it(start, newline, here, capfd):
    text = f"{start}# @package _global_\noptim:\n  lr: 0.25\n"
    (here / "exp/mine.yaml").write_text(text, newline=newline)
    assert main(["--config-dir", ".", "+exp=mine", "--cfg", "job"]) == 0
    assert yaml.safe_load(capfd.readouterr().out)["optim"]["lr"] == 0.25


def test_an_empty_experiment_file_and_a_missing_run_are_named(here, capfd):
    (here / "exp/mine.yaml").touch()
    assert "exp/mine.yaml" in refusal(capfd, "--config-dir", ".", "+exp=mine")
    (here / "out").mkdir()
    with pytest.raises(api.InputError, match=r"out/missing.*no such folder"):
        api.load("out/missing")


def test_a_runs_data_is_its_own_from_any_folder_and_in_any_copy(finished, here, monkeypatch):
    (here / "text.txt").write_text("A line of the run's own text.\n" * 600)
    shutil.copytree(finished, "base")
    rows = train("run", "data.path=text.txt", "checkpoint.load=base", "train.stop_at=3")
    (here / "sub").mkdir()
    monkeypatch.chdir("sub")
    shutil.copy("../text.txt", "copy.txt")
    for named in ([], ["data.path=../text.txt"], ["data.path=copy.txt"]):
        [found] = api.run(["task=eval", "checkpoint.load=../run", "eval.batches=1", *named]).metrics
        assert found["valid/loss"] == pytest.approx(rows[-1]["valid/loss"], rel=1e-6)
    assert main(["run_dir=../run", "checkpoint.load=../base", "train.stop_at=4"]) == 0
    monkeypatch.chdir(here)
    assert main(["run_dir=run"]) == 0
    assert len(metrics("run")) == 6


def test_a_runs_config_file_repeats_it(finished):
    shutil.copy(finished / "config.yaml", "again.yaml")
    assert main(["--config-path", str(Path.cwd()), "--config-name", "again", "run_dir=again"]) == 0
    assert metrics("again") == metrics(finished)


def test_a_sweep_gets_no_point_with_other_settings_unasked(capfd):
    sweep = ["-m", *tiny("train.steps=1", "run_dir=sweep")]
    assert main([*sweep, "seed=1,2", "optim.lr=1e-5"]) == 0
    assert "optim.lr=1e-05" in refusal(capfd, *sweep, "seed=1,2,3")
    for bare in (["run_dir=sweep"], ["-m", "run_dir=sweep"]):
        assert "run_dir=sweep/seed-1" in refusal(capfd, *bare)
    assert main(["run_dir=sweep/seed-1", "train.steps=2"]) == 0
    assert main([*sweep, "seed=1,2,3", "optim.lr=1e-5"]) == 0
    assert sorted(path.name for path in Path("sweep").glob("seed*")) == [
        f"seed-{seed}" for seed in (1, 2, 3)
    ]


def test_a_named_run_beats_a_presets_model_for_other_tasks(finished):
    mine = preset("model: {pretrained: some/model}")
    assert main([*mine, f"run_dir={finished}", "task=eval", "eval.batches=1"]) == 0


def test_a_branch_without_a_step_is_refused(finished, capfd):
    assert "give a greater length" in refusal(capfd, f"checkpoint.branch={finished}")
