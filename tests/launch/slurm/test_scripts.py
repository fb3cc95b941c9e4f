"""What is submitted: batch scripts and frozen code. None of this needs Slurm."""

import pytest

from runner.__main__ import main
from runner.config.launcher import LauncherConfig
from runner.config.parallel import ParallelConfig
from runner.launch.code_snapshot import CodeSnapshot
from runner.launch.slurm.sizes import nodes_and_tasks
from tests.support import ROOT, refusal, tiny, tiny_config


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "outputs").exists()


def scripts(capfd, *overrides):
    """Each script's options, and its text."""
    assert main(["-m", *tiny("launcher=slurm", "launcher.dry_run=true", *overrides)]) == 0
    texts = capfd.readouterr().out.split("#!/bin/bash")[1:]
    return [
        ({line[10:] for line in text.splitlines() if line.startswith("#SBATCH --")}, text)
        for text in texts
    ]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("tp", "dp", "launcher", "expected"),
    [
        (2, 2, {}, (1, 4)),
        (1, 1, {"gpus_per_node": 8}, (1, 1)),
        (4, 4, {"gpus_per_node": 8}, (2, 8)),
        (2, 3, {"tasks_per_node": 4}, (3, 2)),
        (8, 1, {"gpus_per_node": 8, "tasks_per_node": 4}, (2, 4)),
        (1, 5, {"tasks_per_node": 4}, (5, 1)),
    ],
)
def test_nodes_and_tasks_follow_from_the_layout(tp, dp, launcher, expected):
    assert nodes_and_tasks(ParallelConfig(tp=tp, dp=dp), LauncherConfig(**launcher)) == expected


def test_every_resource_comes_from_config_and_equal_points_share_an_array(capfd):
    asked = "partition=p account=a qos=q constraint='x|y' gpus_per_node=2 gpu_type=h100 mem_gb=1.5"
    asked += " cpus_per_task=3 time_min=8 max_parallel=2 sbatch.exclusive=true sbatch.nice=0"
    overrides = [f"launcher.{item}" for item in (*asked.split(), "setup=['module load cuda']")]
    (small, text), (large, _) = scripts(capfd, *overrides, "parallel.dp=1,4", "seed=1,2,3")
    shared = "partition=p account=a qos=q constraint='x|y' mem=1536M cpus-per-task=3 time=8"
    shared += " array=0-2%2 exclusive nice=0 signal=USR2@120 requeue"
    assert set(shared.split()) <= small & large
    assert small - large == {"nodes=1", "ntasks-per-node=1", "gpus-per-node=h100:1"}
    assert large - small == {"nodes=2", "ntasks-per-node=2", "gpus-per-node=h100:2"}
    assert text.index("\nmodule load cuda\n") < text.index("\nexec ")


def test_prepare_is_one_task_without_gpus(capfd, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    launcher = ("launcher.gpus_per_node=8", "launcher.prepare_partition=cpu", "parallel.dp=2")
    [(options, _)] = scripts(capfd, "task=prepare", "data.path=a.txt", *launcher)
    assert {"ntasks-per-node=1", "partition=cpu", "cpus-per-task=8"} <= options
    assert not any(option.startswith("gpu") for option in options)


def test_the_tokenizing_job_inherits_none_of_the_gpu_jobs_size(capfd, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    asked = "account=a qos=gpu mem_gb=900 gpus_per_node=8 sbatch.exclusive=true sbatch.nice=1"
    overrides = ["data.path=a.txt", *(f"launcher.{item}" for item in asked.split())]
    (first, _), (second, _) = scripts(capfd, *overrides, "launcher.prepare_sbatch.time=600")
    assert {"account=a", "nice=1", "time=600"} <= first
    assert {"qos=gpu", "mem=921600M", "exclusive", "time=60"} <= second - first
    [(typed, _)] = scripts(capfd, "task=prepare", *overrides)
    assert {"qos=gpu", "mem=921600M", "exclusive"} <= typed


def test_max_array_splits_a_sweep(capfd):
    arrays = scripts(capfd, "seed=range(5)", "launcher.max_array=2")
    assert ["array=0-1%2" in options for options, _ in arrays] == [True, True, False]
    assert [text.count("/seed-") for _, text in arrays] == [2, 2, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("launcher.partition='a\ntouch b'", "control character"),
        ("launcher.sbatch.comment='a\ntouch b'", "control character"),
        ("run_dir='a\ntouch b'", "control character"),
        ("launcher.sbatch.nodes=2", "change launcher.nodes or launcher.tasks_per_node instead"),
        ("launcher.prepare_sbatch.comment='a\ntouch b'", "control character"),
        ("launcher.prepare_sbatch.array=1", "is set by the launcher"),
        ("launcher.sbatch.N=2", "long option"),
        ("launcher.srun.ntasks=2", "change the layout instead"),
        ("launcher.python=nsys 'profile", "can't be split into words"),
        ("launcher.warning_s=3600", "leaves no time"),
        ("launcher.warning_s=65536", "above Slurm's limit of 65535"),
        ("launcher.tasks_per_node=4", "each task needs a GPU"),
    ],
)
def test_what_would_make_a_wrong_script_is_refused(capfd, override, message):
    dry = ("launcher=slurm", "launcher.dry_run=true", "launcher.gpus_per_node=2")
    assert message in refusal(capfd, *tiny(*dry, override))


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ("pyxis", "--container-mounts=/shared:/shared --cpu-bind=cores python -u "),
        ("apptainer", "--bind /shared /shared/images/pytorch.sif python -u "),
    ],
)
def test_a_dry_run_shows_the_whole_srun_command_of_a_container_preset(capfd, site, words):
    command = [
        "--config-dir",
        str(ROOT / "slurm/conf"),
        f"launcher={site}",
        "launcher.dry_run=true",
    ]
    assert main([*command, *tiny()]) == 0
    assert words in capfd.readouterr().out.partition("\n  srun --kill-on-bad-exit=1 ")[2]


def test_srun_options_are_text(capfd):
    srun = "container-image=host#nvidia/pytorch:25.01 mpi=false container-mounts=/a:/a,/b:/b"
    options = [f"launcher.srun.{option}" for option in srun.split()]
    assert main(tiny("launcher=slurm", "launcher.dry_run=true", *options)) == 0
    shown = "'--container-image=host#nvidia/pytorch:25.01' --container-mounts=/a:/a,/b:/b "
    assert shown in capfd.readouterr().out


@pytest.mark.parametrize("preset", ["gpt2_124m", "gpt3_1_3b", "gpt3_175b", "llama_8b"])
def test_a_preset_for_gpus_is_never_submitted_without_them(capfd, preset):
    command = (f"+exp={preset}", "launcher=slurm", "launcher.dry_run=true", "data.tokenizer=byte")
    command += ("data.builtin_text=true",)
    assert "launcher.gpus_per_node" in refusal(capfd, *command)
    assert main([*command, "launcher.gpus_per_node=8"]) == 0
    assert "--gpus-per-node=8" in capfd.readouterr().out


def test_a_machine_without_slurm_says_so(capfd, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in refusal(capfd, *tiny("launcher=slurm"))


@pytest.mark.fast
def test_a_users_package_is_frozen_with_what_it_imports(tmp_path, monkeypatch):
    files = {
        "my_nets/__init__.py": "",
        "my_nets/net.py": "import torch\nfrom my_blocks import attention\nraise SystemExit",
        "my_nets/sizes.json": "{}",
        "my_nets/weights.bin": "0" * 2**21,
        "my_blocks/attention.py": "def build():\n    import my_kernels",
        "my_blocks/corpus.txt": "",
        "my_kernels.py": "",
        "my_notes.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    snapshot = CodeSnapshot(tmp_path / "slurm", [tiny_config("model.provider=my_nets.net:build")])
    snapshot.write()
    left_out = {name for name in files if not (snapshot.folder / name).exists()}
    assert left_out == {"my_nets/weights.bin", "my_blocks/corpus.txt", "my_notes.py"}
    assert not (snapshot.folder / "torch").exists()
    assert not (snapshot.folder / "runner/models").is_symlink()
