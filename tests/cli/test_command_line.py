"""What a user types, and what they hear back."""

import subprocess
import sys

import pytest
import yaml

from runner.__main__ import main
from runner.cli.help import keys_as_markdown
from runner.config import keys
from runner.config.schema import Config
from runner.config.section import declarations
from tests.support import ROOT, metrics, refusal, tiny, train


def composed(capfd, *arguments):
    assert main([*arguments, "--cfg", "job", "--resolve"]) == 0
    return keys.flatten(yaml.safe_load(capfd.readouterr().out))


def test_all_problems_come_at_once_with_the_nearest_values_and_without_torch(tmp_path):
    mistakes = "parallel.tp=3 parallel.pp=5 train.micro_batch=5"
    mistakes += " data.path=café.jsonl optim.lrr=1 clip.norm_type=0.5"
    code = "import sys; from runner.__main__ import main"
    code += "; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [
        sys.executable,
        "-c",
        code,
        "+exp=gpt_tp2_pp2",
        f"run_dir={tmp_path}/run",
        *mistakes.split(),
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "2 False\n"
    assert result.stderr.startswith("error: 6 problems:")
    for fix in (
        "parallel.tp=2 or 4",
        "parallel.pp=4",
        "train.micro_batch=4 or 6",
        "café.jsonl",
        "mean optim.lr?",
    ):
        assert fix in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("+exp=missing", "gpt_tp2_pp2"),
        ("ddp=deepspeed", "fsdp"),
        ("task=trian", "did you mean train?"),
        ("+extra.key=1", "extra.key is not a key"),
        ("train.steps=1.5", "train.steps=1.5"),
        ("train.steps=0", "greater than or equal to 1"),
        ("train.steps=5 train.samples=50", "set only one"),
        ("optim.lr=1e-3,3e-4", "--multirun"),
        ("optim.lr=nan", "finite"),
        ("optim.name=adam", "adamw, sgd"),
        ("optim.betas=[0.9]", "too few"),
        ("model.moe.dense_layers=a", "error: model.moe.dense_layers=a: it should be an integer"),
        ("model.moe=3 data.path={a:1}", "2 problems:"),
        ("seed=${missing}", "missing"),
        ("train", "key=value"),
        ("wandb.name=a(b", """python -m runner 'wandb.name='"'"'a(b'"'"''"""),
        ("train.rampup=[5,4,100]", "never lands"),
        ("train.rampup=[3,3,100] train.micro_batch=2", "a batch of 3"),
        ("parallel.tp=4 parallel.sequence_parallel=true data.seq_len=30", "data.seq_len=28 or 32"),
        ("task=eval", "checkpoint.load"),
        ("lr=0.1", "did you mean optim.lr?"),
        ("--resolve", "--cfg"),
        ("model.layers=100000", "above the limit of 2,048"),
        ("model.heads=1e18", "model.heads=1000000000000000000 is above the limit"),
        ("parallel.dp=10000 train.global_batch=10000", "the limit on one machine is 128"),
        ("-m seed=range(10000000000)", "more than 10,000 points"),
        ("-m seed=range(101) data.seed=range(100)", "more than 10,000 points"),
        ("model.hidden=65536 model.layers=100 device=cpu", "GiB of memory, but this machine has"),
        ("run_dir=.", "current folder"),
        ("profile.enabled=true profile.ranks=[1]", "ranks are 0 to 0"),
    ],
)
def test_a_mistake_is_named(arguments, cause, capfd):
    assert cause in refusal(capfd, *arguments.split())


def test_help_lists_the_experiments_and_groups(capfd):
    assert main(["--help"]) == 0
    text = capfd.readouterr().out
    assert all(path.stem in text for path in (ROOT / "conf").glob("*/*.yaml"))
    assert "ddp: fsdp, local, torch" in text


def test_typed_values_beat_presets_and_sizes_survive_a_change_of_family(capfd):
    config = composed(capfd, "+exp=gpt_tp2_pp2", "model=llama", "parallel.tp=1", "precision=fp16")
    assert (config["model.name"], config["model.hidden"], config["parallel.tp"]) == (
        "llama",
        128,
        1,
    )
    assert (config["parallel.pp"], config["precision.name"]) == (2, "fp16")


@pytest.mark.parametrize(
    "text", ["Hello, world", "def main():", "café", "it's ${x} \\", "a=b [1]", "007"]
)
def test_a_prompt_is_taken_literally(text, capfd):
    assert composed(capfd, f"generate.prompt={text}")["generate.prompt"] == text


def test_hydras_own_quoting_still_works(capfd):
    assert composed(capfd, "generate.prompt='a, b'")["generate.prompt"] == "a, b"


def test_a_length_in_samples_replaces_the_presets_steps(tmp_path):
    run_dir = tmp_path / "my run (café), 100%"
    small = ("parallel.tp=1", "parallel.pp=1", "model.layers=1", "eval.batches=1")
    assert main(["+exp=gpt_tp2_pp2", *small, "train.samples=4.8e1", f"run_dir={run_dir}"]) == 0
    assert [row["samples"] for row in metrics(run_dir)] == [24, 48]
    saved = yaml.safe_load((run_dir / "config.yaml").read_text())
    assert (saved["train"]["steps"], saved["train"]["samples"]) == (None, 48)


def test_only_keys_without_any_effect_get_a_warning(tmp_path, capfd):
    train(
        tmp_path,
        "precision.loss_scale.initial=1024",
        "ddp=local",
        "ddp.bucket_mib=1",
        "optim.zero=true",
    )
    warnings = [line for line in capfd.readouterr().err.splitlines() if "no effect" in line]
    assert warnings == [
        "warning: precision.loss_scale.initial has no effect: it needs precision=fp16"
    ]


def test_a_folder_with_a_users_own_config_is_left_alone(tmp_path, capfd):
    (tmp_path / "config.yaml").write_text("mine: true")
    assert "isn't a run's" in refusal(capfd, *tiny(f"run_dir={tmp_path}"))
    assert (tmp_path / "config.yaml").read_text() == "mine: true"


def test_help_describes_every_key_and_task(capfd):
    assert main(["--help"]) == 0
    text = " ".join(capfd.readouterr().out.split())
    assert {key.name for key in declarations(Config)} == keys.values(Config()).keys()
    for key in declarations(Config):
        assert key.description and f"{key.name}=" in text and key.description in text, key.name
    assert "verify a few steps" in text


@pytest.mark.fast
def test_the_page_of_keys_is_up_to_date():
    assert (ROOT / "docs/keys.md").read_text() == keys_as_markdown() + "\n", "run `make docs`"
