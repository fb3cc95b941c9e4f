"""What users stored with a release, and the names that they wrote against, keep working."""

import contextlib
import inspect
import io
import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from runner import api
from runner.__main__ import main
from runner.config import keys
from tests.support import assert_same_run, last_checkpoint, metrics, saved_tensors

ARCHIVE = Path(__file__).with_name("3644924.tar.xz")  # made by `record.py`
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("./expected.json"))

# The recording machine's kernels may round otherwise than this one's. In fp16 that is one unit in
# the last place.
TOLERANCE = {"fp16_fsdp": 2**-10}
ONE_PROCESS = ("parallel.tp=1", "parallel.pp=1", "parallel.dp=1", "parallel.ep=1")
# A released preset may change how it is run, but not what it trains.
HOW_IT_RUNS = ("device", "train.compile", "launcher.")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def composed(*overrides):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main([*overrides, "--cfg", "job"]) == 0
    return keys.flatten(yaml.safe_load(text.getvalue()))


def assert_continues(run_dir, expected):
    """Later versions may log more, but whatever the release logged must be the same."""
    pairs = zip(metrics(run_dir), expected, strict=True)
    rows = [{key: row[key] for key in wanted} for row, wanted in pairs]
    assert_same_run(rows, expected, TOLERANCE.get(run_dir, 1e-5))


def test_the_fixtures_are_small():
    assert ARCHIVE.stat().st_size < 10**6


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stored_run_resumes_as_it_would_have(stored, name):
    command, expected = EXPECTED["runs"][name]
    assert len(metrics(name)) == 3
    assert main(command) == 0
    assert_continues(name, expected)


@pytest.mark.parametrize("name", ["experts", "zero_ema", "fp16_fsdp"])
def test_a_stored_run_resumes_on_another_layout_and_from_its_new_checkpoint(stored, name):
    command, expected = EXPECTED["runs"][name]
    alone = [item for item in command if not item.startswith("parallel.")]
    assert main([*alone, *ONE_PROCESS, "train.stop_at=4"]) == 0
    assert main(command) == 0
    assert_continues(name, expected)


def test_a_stored_sweep_is_listed_and_resumes_in_its_folders(stored, capfd):
    command, points = EXPECTED["sweep"]
    assert main(["task=status", "run_dir=sweep"]) == 0
    table = capfd.readouterr().out
    assert table.count("3/6") == 2 and table.count("stopped") >= 2
    assert main(command) == 0
    assert {str(folder) for folder in Path("sweep").glob("*/")} == set(points)
    for folder, expected in points.items():
        assert_continues(folder, expected)


@pytest.mark.parametrize("source", EXPECTED["scores"])
def test_a_stored_export_scores_as_it_did(stored, source):
    command, loss = EXPECTED["scores"][source]
    assert main(command) == 0
    assert json.loads(Path("score.json").read_text())["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_safetensors_export_keeps_its_names_and_bits(stored):
    export = ["task=export", "checkpoint.load=isolated", "export.format=safetensors"]
    assert main([*export, "export.out=again"]) == 0
    before, now = (load_file(f"{folder}/model.safetensors") for folder in ("safetensors", "again"))
    torch.testing.assert_close(now, before, rtol=0, atol=0)


def test_pytorchs_converter_finds_the_same_tensors_in_a_new_checkpoint(stored):
    command, _ = EXPECTED["runs"]["zero_ema"]
    before = saved_tensors(last_checkpoint("zero_ema"))
    assert main(command) == 0
    now = saved_tensors(last_checkpoint("zero_ema"))
    assert {name: t.shape for name, t in now.items()} == {n: t.shape for n, t in before.items()}


def test_every_released_key_still_exists():
    assert keys.flatten(EXPECTED["defaults"]).keys() <= composed().keys()


@pytest.mark.parametrize("preset", EXPECTED["presets"])
def test_a_released_preset_keeps_what_it_trains(preset):
    before, now = keys.flatten(EXPECTED["presets"][preset]), composed(f"+exp={preset}")
    kept = {key: value for key, value in before.items() if not key.startswith(HOW_IT_RUNS)}
    assert {key: now[key] for key in kept} == kept


@pytest.mark.parametrize("name", EXPECTED["api"])
def test_a_released_name_keeps_its_arguments_and_attributes(name):
    offered, value = EXPECTED["api"][name], getattr(api, name)
    assert name in api.__all__
    assert [a for a in offered["attributes"] if not hasattr(value, a)] == []
    if name == "ModelConfig":  # its arguments are keywords, in any order
        assert set(offered["arguments"]) <= set(inspect.signature(value).parameters)
    elif callable(value):
        arguments = list(inspect.signature(value).parameters)
        assert arguments[: len(offered["arguments"])] == offered["arguments"]
