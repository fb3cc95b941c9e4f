"""A user's own model, parts, loss, optimizer and data, from outside our tree."""

import json
import shutil
import subprocess

import pytest

from runner.__main__ import main
from runner.checkpoint.manifest import Manifest
from runner.config.schema import Config
from runner.config.section import Trait, keys_with
from tests.support import ROOT, assert_same_run, last_checkpoint, metrics, refusal, tiny, train

EXAMPLE = ROOT / "examples/palm"
EXTRAS = (
    "model.loss=extras.py:z_loss",
    "optim.name=extras.py:nadam",
    "data.provider=extras.py:sums",
)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "my project")


def palm(project, *overrides):
    return ["--config-dir", str(project), "+exp=palm", *tiny("model.layers=2", *overrides)]


def rewrite(project, old, new):
    source = (project / "palm.py").read_text()
    assert old in source
    (project / "palm.py").write_text(source.replace(old, new))


@pytest.mark.fast
def test_the_docs_show_the_example_as_it_is():
    page = (ROOT / "docs/own-model.md").read_text()
    assert (EXAMPLE / "palm.py").read_text() in page
    assert (EXAMPLE / "exp/palm.yaml").read_text() in page


def test_the_example_trains_against_the_installed_wheel(installed_wheel, project, tmp_path):
    command = [installed_wheel, "-m", "runner", *palm(project.name, "run_dir=run", "parallel.tp=2")]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=240)
    assert main(palm(project, f"run_dir={tmp_path / 'here'}")) == 0
    assert_same_run(metrics(tmp_path / "run"), metrics(tmp_path / "here"))


def test_with_its_own_loss_optimizer_and_data_it_resumes_on_any_layout(project, tmp_path, capfd):
    def run(name, *layout):
        assert main(palm(project, f"run_dir={tmp_path / name}", "model.dropout=0.1", *layout)) == 0
        return metrics(tmp_path / name)

    run("split", *EXTRAS, "parallel.tp=2", "parallel.sequence_parallel=true", "train.stop_at=3")
    rows = run("split", *EXTRAS, "parallel.pp=2", "parallel.dp=2", "ddp=fsdp")
    assert_same_run(rows, run("plain", *EXTRAS))
    without = run("without", *EXTRAS[1:], "train.steps=1")
    # At the start the logits are near zero, so that their logsumexp is near log(257).
    assert rows[0]["train/loss"] - without[0]["train/loss"] == pytest.approx(3.08e-3, rel=0.02)

    evaluate = ["task=eval", f"checkpoint.load={tmp_path / 'split'}", "eval.batches=1"]
    assert "model.provider" in refusal(capfd, *evaluate)
    assert "extras.py:sums" in refusal(capfd, *evaluate, f"--config-dir={project}", "+exp=palm")
    report = tmp_path / "eval.json"
    assert (
        main([*evaluate, f"--config-dir={project}", "+exp=palm", EXTRAS[2], f"eval.out={report}"])
        == 0
    )
    assert json.loads(report.read_text())["loss"] == pytest.approx(rows[-1]["valid/loss"], rel=1e-5)


def test_a_sweep_over_its_own_option(project, tmp_path):
    sweep = "model.options.expansion=1,2", "train.steps=1", f"run_dir={tmp_path / 'sweep'}"
    assert main(["-m", *palm(project, *sweep)]) == 0
    runs = (tmp_path / "sweep").glob("*/metrics.jsonl")
    assert len({metrics(file.parent)[0]["train/loss"] for file in runs}) == 2


def test_verify_passes_it_and_names_the_parameter_of_a_planted_fault(project, tmp_path, capfd):
    command = palm(project, "task=verify", "parallel.tp=2", f"run_dir={tmp_path}/run")
    # Each rank applies this gain to its own features, and so has only a part of its gradient.
    gain = "self.gain = api.parameter(1, initial=api.Initial(1.0), partial=True)\n        self.up ="
    rewrite(project, "self.up =", gain)
    rewrite(project, "self.up(x).relu()", "(self.up(x) * self.gain).relu()")
    assert main(command) == 0
    rewrite(project, ", partial=True", "")
    assert main(command) == 1
    assert "blocks.0.mlp.gain" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            'return {"embedding": embedding, **blocks, "head": head}',
            "return head",
            "must return a dict",
        ),
        (
            "blocks = {",
            "one = ParallelBlock(config, mesh)\n    blocks = {'a': one, 'b': one} or {",
            "a and b are one module",
        ),
        ("def palm(", "def other(", "defines no palm"),
        ("def palm(", "palm = 3\ndef other(", "should be a class or a function"),
        ("import Tensor, nn", "import Tensor nn", "invalid syntax"),
    ],
)
def test_a_faulty_provider_is_refused(old, new, said, project, tmp_path, capfd):
    rewrite(project, old, new)
    assert said in refusal(capfd, *palm(project, f"run_dir={tmp_path}/run"))


@pytest.mark.parametrize(
    ("family", "swap"),
    [
        ("llama", f"model.attention={EXAMPLE}/extras.py:NormedAttention"),
        ("gpt", f"model.mlp={EXAMPLE}/palm.py:SquaredReluMlp"),
        ("t5", "model.norm=runner.api:LayerNorm"),
    ],
)
def test_one_class_of_a_built_in_model_can_be_swapped(family, swap, tmp_path):
    base = f"model={family}", "model.layers=1", "train.steps=1"
    (swapped,), (plain,) = (
        train(tmp_path / "swapped", *base, swap),
        train(tmp_path / "plain", *base),
    )
    assert swapped["train/grad_norm"] != pytest.approx(plain["train/grad_norm"], rel=1e-4)


def test_an_experiment_with_a_built_in_name_does_not_lose_in_silence(project, capfd):
    shutil.copy(project / "exp/palm.yaml", project / "exp/gpt_tp2_pp2.yaml")
    assert "rename it" in refusal(capfd, "-cd", str(project), "+exp=gpt_tp2_pp2")
    assert main(["-cd", str(project), "+exp=palm", "--cfg", "job"]) == 0
    assert "gpt_tp2_pp2.yaml has the name of a built-in" in "".join(capfd.readouterr())


def test_code_that_a_checkpoint_names_is_never_run(tmp_path, capfd):
    train(tmp_path / "run", "model.layers=1", "train.steps=1")
    folder = last_checkpoint(tmp_path / "run")
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    original = Manifest.read(folder)
    for key in keys_with(Trait.CODE, Config):
        planted = original.config | {key: f"{tmp_path}/code.py:thing"}
        planted |= {"objective.name": "grpo"} if key == "objective.reward" else {}  # which uses it
        original.model_copy(update={"config": planted}).write(folder)
        status = main([f"checkpoint.branch={folder}", f"run_dir={tmp_path / key}", "train.steps=2"])
        assert status == 2
        assert "code that a checkpoint names is never run" in capfd.readouterr().err
    assert not (tmp_path / "ran").exists()
