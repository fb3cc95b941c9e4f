"""No byte of a secret is in anything that is made for sharing."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

from runner.__main__ import main
from runner.config import keys
from runner.config.schema import Config
from runner.config.sharing import PublicView, public_command
from runner.tokenizers.tokenizer import byte_tokenizer
from runner.tracking.reports.summaries import collect_runs
from runner.tracking.runs.records import JobRecords, JobResult, JobSpec
from tests.support import ROOT, refusal, tiny, train
from tests.support.run_folders import write_point

CANARY = "canary7Qx2Zk"
SHELL = [
    f"launcher.setup=['export TOKEN={CANARY}']",
    f"++launcher.sbatch.export='ALL,TOKEN={CANARY}'",
    f"launcher.python=env TOKEN={CANARY} python",
]


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if CANARY.encode() in path.read_bytes()]


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A folder that only the environment names, with a corpus and a model."""
    (folder := tmp_path / CANARY).mkdir()
    (folder / "corpus.txt").write_text("The tide comes in, and the tide goes out.\n" * 300)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_positions": 16, "vocab_size": 257}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256))
    model.save_pretrained(folder / "base")
    byte_tokenizer().save(folder / "base")
    monkeypatch.setenv("PRIVATE", str(folder))
    monkeypatch.setenv("TOKEN", CANARY)
    monkeypatch.setenv("LAYERS", "2")
    return folder


FROM_ENVIRONMENT = [
    "model.pretrained=${oc.env:PRIVATE}/base",
    "model.layers=${oc.env:LAYERS}",
    "vars.root=${oc.env:PRIVATE}",
    "data.path=${vars.root}/corpus.txt",
    "train.steps=2",
]


def test_wandb_tensorboard_and_the_report(private, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    for setting in ("META", "MACHINE_INFO"):
        monkeypatch.delenv(f"WANDB_X_DISABLE_{setting}")
    command = [*FROM_ENVIRONMENT, *SHELL, "run_dir=${oc.env:PRIVATE}/run-${oc.env:TOKEN}"]
    command += ["generate.during_training=['Say ${oc.env:TOKEN}']", "generate.max_tokens=2"]
    command += ["wandb.tags=[plain,'${oc.env:TOKEN}']", "wandb.group=${oc.env:TOKEN}"]
    command += ["wandb.wait_s=120", "tensorboard.enabled=true"]
    monkeypatch.setattr(sys, "argv", ["runner", *command])
    assert main(tiny(*command)) == 0
    assert [row["step"] for row in server.history if "train/loss" in row] == [1, 2]
    assert b"Say ${oc.env:TOKEN}" in server.received
    assert b"${vars.root}/corpus.txt" in server.received
    assert server.runs[0]["displayName"] == "run-${oc.env:TOKEN}"
    assert CANARY.encode() not in server.received

    run = private / f"run-{CANARY}"
    assert not leaks(run / "tensorboard")
    assert main(["task=report", f"run_dir={run}"]) == 0
    page = (run / "report.html").read_text()
    assert CANARY not in page and "${vars.root}/corpus.txt" in page


def test_every_export(private, tmp_path, capfd):
    train(tmp_path / "run", *FROM_ENVIRONMENT, *SHELL, "model.lora.rank=2")
    for kind in ("release", "safetensors", "hf", "peft"):
        options = [f"export.format={kind}", f"export.out={tmp_path / kind}", *SHELL]
        assert main(["task=export", f"checkpoint.load={tmp_path}/run", *options]) == 0
        assert not leaks(tmp_path / kind)
    (manifest,) = tmp_path.glob("release/**/manifest.json")
    saved = json.loads(manifest.read_text())["config"]
    assert saved["model.layers"] == 2 and not {"data.path", "run_dir", "optim.lr"} & set(saved)
    assert "set data.path" in refusal(capfd, "task=eval", f"checkpoint.load={tmp_path}/release")
    for kind in ("release", "safetensors"):
        assert (
            main(["task=generate", f"checkpoint.load={tmp_path / kind}", "generate.prompt=a"]) == 0
        )


def test_a_sweeps_folders_names_and_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", CANARY)
    swept = [f"launcher.python='env T={CANARY} python',python", "vars.x=a,${oc.env:TOKEN}"]
    command = ["-m", *tiny(f"run_dir={tmp_path}", "train.steps=1", "model.layers=1"), *swept]
    assert main(command) == 0
    points = collect_runs(tmp_path).points
    names = [name for point in points for name in (point.folder.name, point.config["wandb.name"])]
    assert len(set(names)) == 8 and CANARY not in str(names)
    assert main(["task=report", f"run_dir={tmp_path}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert CANARY not in page and "${oc.env:TOKEN}" in page


def test_the_report_of_an_older_runs_failure(tmp_path):
    """Its record has no `from_environment`, and its name has a swept key's shell text."""
    swept = {"launcher.python": f"env T={CANARY}-1 python"}
    values = keys.values(Config()) | swept | {"wandb.name": f"launcher.python=env T={CANARY}-1"}
    values |= {"data.path": f"/srv/{CANARY[::-1]}/a.txt"}
    del values["from_environment"]
    write_point(folder := tmp_path / f"launcher.python-env-T-{CANARY}", {}, [3])
    records = JobRecords(folder, "train")
    records.open(JobSpec(config=values, swept=swept, asked={"data.path": "${oc.env:ROOT}/a.txt"}))
    cause = f"no such file: ../{CANARY[::-1]}/a.txt; the hub refused T={CANARY[:9]}"
    records.write(JobResult(state="failed", cause=cause))
    assert main(["task=report", f"run_dir={tmp_path}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert CANARY[:6] not in page and CANARY[::-1] not in page
    assert "no such file: ../.../a.txt; the hub refused T=..." in page


@pytest.mark.fast
def test_points_with_one_expression_are_still_told_apart(tmp_path):
    for name, lr, seed in [("a", 0.1, 1), ("b", 0.1, 2), ("c", 0.2, 3)]:
        write_point(tmp_path / name, {}, [3, 2, 1])
        values = {"optim.lr": lr, "seed": seed, "from_environment": {"optim.lr": "${oc.env:LR}"}}
        JobRecords(tmp_path / name, "train").write(JobSpec(config=keys.values(Config()) | values))
    sweep = collect_runs(tmp_path).for_sharing()
    assert sorted(len(group.points) for group in sweep.seed_groups) == [1, 2]
    assert {point.value("optim.lr") for point in sweep.points} == {"${oc.env:LR}"}


@pytest.mark.fast
def test_short_values_hide_nothing_else():
    expressions = {"vars.mode": "${oc.env:MODE}", "run_dir": "${oc.env:SCRATCH}/sweeps/lr"}
    values = {"vars": {"mode": "auto", "n": 1}, "device": "auto", "wandb.group": "lr"}
    values |= {"run_dir": "/home/ann/sweeps/lr/seed-1", "from_environment": expressions}
    public = PublicView(values | {"model.mlp": "/home/ann/sweeps/lr/slurm/own.py:Mlp"})
    assert public.values == {
        "vars": {"mode": "${oc.env:MODE}", "n": 1},
        "device": "auto",
        "wandb.group": "lr",
        "run_dir": "${oc.env:SCRATCH}/sweeps/lr",
        "model.mlp": "${oc.env:SCRATCH}/sweeps/lr/slurm/own.py:Mlp",
    }
    assert public.folder_name("seed-1") == "seed-1"


@pytest.mark.fast
def test_a_scripts_own_arguments_stay_at_home():
    ours = ["-m", "+exp=big", "launcher=slurm", "optim.lr=1,2"]
    others = ["--token", CANARY, f"--key={CANARY}", f"launcher={{setup:[{CANARY}]}}"]
    hidden = ["...", "...", "--key=...", "launcher=..."]
    assert public_command(["train.py", *ours, *others]) == ["train.py", *ours, *hidden]


def test_a_safetensors_export_loads_as_the_run_does(tmp_path, capfd):
    train(run := tmp_path / "run", "model=llama", "model.moe.experts=2", "train.steps=2")
    out = tmp_path / "out"
    export = ["task=export", "export.format=safetensors", "export.dtype=fp32"]
    assert main([*export, f"checkpoint.load={run}", f"export.out={out}"]) == 0

    def loss(*source):
        result = tmp_path / "score.json"
        result.unlink(missing_ok=True)
        options = ["task=eval", "train.global_batch=4", "eval.batches=2", f"eval.out={result}"]
        assert main([*options, *source]) == 0
        return json.loads(result.read_text())["loss"]

    expected = loss(f"checkpoint.load={run}")
    assert loss(f"checkpoint.load={out}", "parallel.tp=2") == pytest.approx(expected, rel=1e-6)
    assert main([*export, f"checkpoint.load={out}", f"export.out={tmp_path}/again"]) == 0
    first, again = (load_file(folder / "model.safetensors") for folder in (out, tmp_path / "again"))
    assert first.keys() == again.keys() and all(torch.equal(first[k], again[k]) for k in first)

    load = ["task=eval", f"checkpoint.load={out}"]
    assert "model.hidden" in refusal(capfd, *load, "model.hidden=64")
    (out / "model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors can't be read" in refusal(capfd, *load)


def test_points_that_would_write_one_file_are_refused(tmp_path, capfd):
    train(run := tmp_path / "run", "train.steps=1")
    sweep = ["-m", "task=eval", f"checkpoint.load={run}", f"run_dir={tmp_path}/sweep", "seed=1,2"]
    assert "2 points would write eval.out=" in refusal(capfd, *sweep, f"eval.out={tmp_path}/x.json")
    assert not (tmp_path / "x.json").exists()


@pytest.mark.parametrize(
    "release", sorted((ROOT / "tests/release").glob("*.tar.xz")), ids=lambda p: p.name
)
def test_a_releases_safetensors_export_generates_as_its_checkpoint(tmp_path, capfd, release):
    shutil.unpack_archive(release, tmp_path, filter="data")
    texts = []
    for kind in ("safetensors", "release"):
        capfd.readouterr()
        options = ["generate.prompt=The", "generate.max_tokens=6", "generate.temperature=0"]
        assert main(["task=generate", f"checkpoint.load={tmp_path / kind}", *options]) == 0
        texts.append(capfd.readouterr().out.partition("The")[2])
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize("how", [["hydra.run.dir"], ["hydra.sweep.dir", "-m", "seed=1,2"]])
def test_a_folder_that_hydra_takes_from_the_environment(tmp_path, monkeypatch, how):
    monkeypatch.setenv("PRIVATE", str(folder := tmp_path / CANARY))
    key, *more = how
    assert main([*tiny("train.steps=1", "model.layers=1", key + "=${oc.env:PRIVATE}"), *more]) == 0
    assert main(["task=report", f"run_dir={folder}"]) == 0
    assert CANARY not in (folder / "report.html").read_text()
