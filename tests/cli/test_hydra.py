"""Hydra's own features, which must behave as its documentation says."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from runner.__main__ import main
from runner.config import keys
from tests.support import metrics, refusal, tiny
from tests.support.launching import environment, finish, runner

SMALL = tiny("model.layers=1", "train.steps=1")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def experiment(text, name="exp/mine", header="# @package _global_\n"):
    path = Path(f"conf/{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + text)
    return ["--config-dir", "conf", "+exp=mine"]


def saved(run_dir):
    return keys.flatten(yaml.safe_load(Path(run_dir, "config.yaml").read_text()))


def shown(capfd, *arguments):
    assert main([*arguments, "--cfg", "job", "--resolve"]) == 0
    return keys.flatten(yaml.safe_load(capfd.readouterr().out))


def folders(capfd, *arguments):
    """Where a sweep would run its points."""
    capfd.readouterr()
    assert main([*arguments, "launcher.dry_run=true"]) == 0
    lines = capfd.readouterr().out.splitlines()
    return [os.path.relpath(line[10:]) for line in lines if line.startswith("would run ")]


def test_hydras_run_dir_is_the_runs_folder_and_a_repeat_resumes(tmp_path, capfd):
    Path("café.txt").write_text("some text to learn from " * 300)
    named = ["data.path=${hydra:runtime.cwd}/café.txt", "wandb.name=${hydra:runtime.output_dir}"]
    for _ in range(2):
        assert main([*SMALL, "hydra.run.dir=my${seed}", *named]) == 0
    assert "already finished" in capfd.readouterr().out and not Path("outputs").exists()
    assert saved("my1234")["wandb.name"] == f"{tmp_path}/my1234"
    assert f"{tmp_path}/café.txt" in str(saved("my1234")["data.path"])


def test_hydras_own_files_go_to_the_runs_folder(tmp_path):
    assert (
        main([*SMALL, "run_dir=r", "hydra.output_subdir=.hydra", "wandb.name=${hydra:run.dir}"])
        == 0
    )
    assert list(Path().iterdir()) == [Path("r")] and Path("r/.hydra/overrides.yaml").exists()
    assert saved("r")["wandb.name"] == "r"


@pytest.mark.parametrize("setting", ["hydra.run.dir=other", "hydra.job.chdir=true"])
def test_a_hydra_setting_without_effect_gets_a_warning(setting, capfd):
    assert folders(capfd, "run_dir=r", setting) == ["r"]
    main(["run_dir=r", setting, "launcher.dry_run=true"])
    assert "has no effect" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m hydra.sweep.dir=s", "s/seed-1 s/seed-2"),
        ("-m hydra.sweep.dir=s run_dir=${hydra:runtime.output_dir}", "s/seed-1 s/seed-2"),
        ("-m hydra.sweep.dir=s hydra.sweep.subdir=${hydra.job.num}", "s/0 s/1"),
        ("-m run_dir=s hydra.sweep.subdir=at${seed}", "s/at1 s/at2"),
        ("-m run_dir=s${seed}", "s1/seed-1 s2/seed-2"),
        (
            "hydra.mode=MULTIRUN run_dir=${oc.env:NOPE,fallback}/x",
            "fallback/x/seed-1 fallback/x/seed-2",
        ),
    ],
)
def test_a_sweeps_folders(arguments, expected, capfd):
    assert folders(capfd, *arguments.split(), "seed=1,2") == expected.split()


def test_a_swept_experiment_may_use_hydras_folders(capfd):
    text = "run_dir: ${hydra:runtime.output_dir}\nhydra:\n  mode: MULTIRUN\n"
    for name in "ab":
        Path(name).write_text("text")
    first, second = map(Path, folders(capfd, *experiment(text), "data.path=a,b"))
    assert (first.name, second.name) == ("data.path-a", "data.path-b")
    assert first.parent == second.parent and first.parent.parent == Path("outputs")
    by_overrides = "hydra.sweep.subdir=${hydra.job.override_dirname}"
    found = folders(capfd, *experiment(text), "seed=1,2", by_overrides)
    assert [name.rpartition(",")[2] for name in found] == ["seed=1", "seed=2"]


def test_two_points_cannot_share_a_subdir(capfd):
    said = refusal(capfd, "-m", "seed=1,2", "hydra.sweep.subdir=same")
    assert "which is the folder of seed=1" in said


def test_a_sweep_composes_once_for_each_group_and_gives_each_point_its_values(monkeypatch):
    loads, load = [], ConfigLoaderImpl.load_sweep_config
    monkeypatch.setattr(
        ConfigLoaderImpl, "load_sweep_config", lambda *given: loads.append(1) or load(*given)
    )
    name = "wandb.name=${seed}-${model.name}-${hydra:job.num}-${hydra:runtime.output_dir}"
    assert main(["-m", *SMALL, "run_dir=s", "seed=1,2", "model=gpt,llama", name]) == 0
    assert len(loads) == 2
    for number, (seed, model) in enumerate([(1, "gpt"), (1, "llama"), (2, "gpt"), (2, "llama")]):
        folder = Path(f"s/model-{model}_seed-{seed}").absolute()
        assert saved(folder)["wandb.name"] == f"{seed}-{model}-{number}-{folder}"
        assert saved(folder)["model.gated"] == (model == "llama")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("${oc.env:NOPE,fallback}/x", "fallback/x"),
        ("${oc.env:NOPE,${oc.env:NOR,deep}}/é (${seed})", "deep/é (1234)"),
        ("a,b", "a,b"),
        ("007", "007"),
        ("it's (${HOME}) \\${x}", "it's (${HOME}) \\${x}"),
    ],
)
def test_a_path_is_text_but_keeps_its_interpolations(typed, expected, capfd):
    assert shown(capfd, f"run_dir={typed}")["run_dir"] == expected


def test_a_users_own_group_can_be_overridden(capfd):
    for name, layers in {"small": 2, "large": 8}.items():
        experiment(f"model:\n  layers: {layers}", f"size/{name}")
    arguments = experiment("defaults:\n  - /size: small\n")
    assert main([*arguments, "size=large", "launcher.dry_run=true"]) == 0
    assert main([*arguments, "size=large", "parallel.pp=8", "launcher.dry_run=true"]) == 0
    assert "model.layers=2 is too few" in refusal(capfd, *arguments, "parallel.pp=8")


def test_a_missing_package_header_is_named(capfd):
    assert "@package _global_" in refusal(capfd, *experiment("seed: 1", header=""))


def test_env_set_and_callbacks_surround_the_training(monkeypatch):
    Path("watching.py").write_text(
        "import json, os, torch\nfrom pathlib import Path\n"
        "from hydra.experimental.callback import Callback\n"
        "class Watch(Callback):\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        Path('rows').write_text(Path('r/metrics.jsonl').read_text())\n"
        "def sgd(groups, config):\n"
        "    Path('seen').write_text(os.environ['COLOUR'])\n"
        "    return torch.optim.SGD(groups, config.lr)\n"
    )
    monkeypatch.syspath_prepend(".")
    settings = ["+hydra.job.env_set.COLOUR=red", "+hydra.callbacks.w._target_=watching.Watch"]
    assert main([*SMALL, "run_dir=r", "optim.name=watching.py:sgd", *settings]) == 0
    assert Path("seen").read_text() == "red" and "COLOUR" not in os.environ
    assert json.loads(Path("rows").read_text())["step"] == metrics("r")[-1]["step"]


def test_flags_and_overrides_may_alternate():
    # In a process of its own, as --info turns on Hydra's debug log for good.
    command = runner("seed=5", "--info", "exp=gpt_tp2_pp2", "-p", "x", "data.seed=1")
    assert "exp/gpt_tp2_pp2" in finish(command, ".", environment(".")).stdout


def test_bash_completes_keys(capfd):
    assert main(["-sc", "install=bash"]) == 0
    script = f"""{capfd.readouterr().out}
        COMP_LINE="{sys.executable} -m runner seed=1 parallel.sequ"
        $(complete -p python | sed 's/.*-F //; s/ .*//')
        echo "${{COMPREPLY[@]}}" """
    done = finish(["bash", "-c", script], ".", environment("."))
    assert done.stdout == "parallel.sequence_parallel=\n", done.stderr


@pytest.mark.parametrize("before", [None, "0"])
def test_a_script_keeps_its_own_setting_of_hydras_errors(before, monkeypatch):
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    if before is not None:
        monkeypatch.setenv("HYDRA_FULL_ERROR", before)
    assert main(["+exp=no_such_file"]) == 2
    assert os.environ.get("HYDRA_FULL_ERROR") == before
