"""What users stored with a release, and the names that they wrote against, keep working."""

import contextlib
import inspect
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import runner
from runner import api
from runner.__main__ import main
from runner.config import keys
from runner.config.migrations import ADDED, RETIRED
from runner.tracking.reports.summaries import collect_runs
from tests.support import ROOT, assert_same_run, last_checkpoint, metrics, refusal, saved_tensors
from tests.support.corpora import write

# Made by `record.py`, and named after their commits.
ARCHIVES = {p.name.partition(".")[0]: p for p in sorted(Path(__file__).parent.glob("*.tar.xz"))}
EXPECTED = {}
for commit, path in ARCHIVES.items():
    with tarfile.open(path) as archive:
        EXPECTED[commit] = json.load(archive.extractfile("./expected.json"))

# The recording machine's kernels may round otherwise than this one's. In fp16 that is one unit in
# the last place, and the checksum of an exact run is another one altogether.
TOLERANCE = {"fp16_fsdp": 2**-10}
CHECKSUM = "train/checksum"
ONE_PROCESS = tuple(f"parallel.{axis}=1" for axis in ("tp", "cp", "pp", "dp", "ep"))
# A released preset may change how it is run, but not what it trains.
HOW_IT_RUNS = ("device", "train.compile", "train.micro_batch", "launcher.")
HOW_IT_RUNS += ("checkpoint.every_minutes", "serve.max_tokens")
# Null now stands for the model's own setting, or else for what the releases had.
SAMPLING = {"max_tokens": 64, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
# Attributes and arguments that a release had but its docs never showed, and so may change.
UNDOCUMENTED = {
    "Attention": "mix_positions",
    "RotaryAttention": "mix_positions precompute",
    "ColumnParallelLinear": "adapter_scale copies",
    "RowParallelLinear": "adapter_scale",
    "parameter": "ep always_gathered matmul copies",
    "Initial": "fill",
    "Batch": "around_compiled as_part host_documents key memo with_fields",
    "Mesh": "across_stages connected deadline device expert_dp is_loss_rank layout nccl "
    "new_host_group rank side_channel speaks_for_replica split_replicas split_tp tp_slices",
    "ModelConfig": "architecture blocks decoder_blocks encoder_decoder expert_width family "
    "head_width key_heads learns_positions mlp_width model_config own_code positions "
    "rotary_width score_scale vocabulary",
    "Callback": "rank_values running",
    "Run": "has_diverged is_due is_ending trainer",
    "InputError": "listing",
}


def each(part, *names):
    """Parametrize by release, and by the names in one part of its `expected.json`."""
    cases = [(release, name) for release in EXPECTED for name in EXPECTED[release][part]]
    assert set(names) <= {name for _, name in cases}
    return pytest.mark.parametrize(
        "release, name", [c for c in cases if c[1] in names or not names]
    )


every_release = pytest.mark.parametrize("release", EXPECTED)


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Work among the release's files. Gives its `expected.json`."""
    with tarfile.open(ARCHIVES[release]) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return EXPECTED[release]


def composed(*overrides):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main([*overrides, "--cfg", "job"]) == 0
    return keys.flatten(yaml.safe_load(text.getvalue()))


def in_one_process(command):
    return [*(item for item in command if not item.startswith("parallel.")), *ONE_PROCESS]


def assert_continues(run_dir, expected):
    """Later versions may log more, but whatever the release logged must be the same."""
    expected = [{key: row[key] for key in row if key != CHECKSUM} for row in expected]
    pairs = zip(metrics(run_dir), expected, strict=True)
    rows = [{key: row[key] for key in wanted} for row, wanted in pairs]
    assert_same_run(rows, expected, TOLERANCE.get(run_dir, 1e-5))


@pytest.mark.fast
@every_release
def test_the_fixtures_are_small(release):
    assert ARCHIVES[release].stat().st_size < 10**6


@pytest.mark.fast
def test_the_changelog_starts_with_this_version_and_each_earlier_one_has_an_archive():
    headings = re.findall(
        r"^## (\S+)(?: \(commit (\w+)\))?", (ROOT / "CHANGELOG.md").read_text(), re.M
    )
    assert headings[0][0] == runner.__version__
    assert {commit for _, commit in headings[1:]} == ARCHIVES.keys()


@each("runs")
def test_a_stored_run_resumes_as_it_would_have(stored, name):
    command, expected = stored["runs"][name]
    assert len(metrics(name)) == 3
    assert main(command) == 0
    assert_continues(name, expected)


@each("runs", "experts", "zero_ema", "fp16_fsdp", "muon", "phases", "lora")
def test_a_stored_run_resumes_on_another_layout_and_from_its_new_checkpoint(stored, name):
    command, expected = stored["runs"][name]
    assert main([*in_one_process(command), "train.stop_at=4"]) == 0
    assert main(command) == 0
    assert_continues(name, expected)


@each("runs", "exact", "lora_exact")
def test_a_stored_exact_run_resumes_with_the_same_bits_on_two_layouts(stored, name):
    command, expected = stored["runs"][name]
    shutil.copytree(name, "alone")
    # Its checkpoint alone must keep the second run exact.
    unnamed = ("train.exact=", "train.micro_batch=", "run_dir=")
    alone = [item for item in in_one_process(command) if not item.startswith(unnamed)]
    assert main(command) == 0
    assert main([*alone, "run_dir=alone"]) == 0
    assert_continues("alone", expected)
    assert metrics("alone") == metrics(name)
    assert len({row[CHECKSUM] for row in metrics("alone")}) == len(expected)


def documents_in_two_files():
    """0.1.0 trained on both files, and so on all of the documents, though one is held out."""
    lines = Path("documents.jsonl").read_text().splitlines(keepends=True)
    write(Path("two/a.jsonl"), "".join(lines[:90]))
    write(Path("two/b.jsonl"), "".join(lines[90:]))
    return "data.path=two", "data.valid.b=two/b.jsonl"


def with_data(command, path, *more):
    return [*(item for item in command if not item.startswith("data.path=")), path, *more]


@pytest.mark.parametrize("release", ["3644924"])
def test_a_run_whose_files_now_give_other_tokens_continues_on_those_of_its_release(stored, capfd):
    command, expected = stored["runs"]["prepared"]
    path, valid = documents_in_two_files()
    write(Path("table.csv"), "a,b\n1,2\n")  # which 0.1.0 read as text
    for other in (path, "data.path=table.csv"):
        assert "prepare.out=PREFIX" in refusal(capfd, *with_data(command, other, valid))
    assert len(metrics("prepared")) == 3
    assert main(with_data(command, "data.path=prepared/corpus", valid)) == 0
    assert "its loss may jump" in capfd.readouterr().err
    assert_continues("prepared", expected)


@pytest.mark.parametrize("release", ["3644924"])
def test_a_run_whose_files_now_give_other_tokens_continues_on_those_if_told(stored):
    command = with_data(stored["runs"]["prepared"][0], *documents_in_two_files())
    assert main([*command, "checkpoint.allow_data_change=true", "train.stop_at=4"]) == 0
    assert main(command) == 0
    assert [row["step"] for row in metrics("prepared")] == [1, 2, 3, 4, 5, 6]


@every_release
def test_a_stored_sweep_is_listed_and_resumes_in_its_folders(stored, capfd):
    command, points = stored["sweep"]
    assert main(["task=status", "run_dir=sweep"]) == 0
    table = capfd.readouterr().out
    assert table.count("3/6") == 2 and table.count("stopped") >= 2
    assert main(command) == 0
    assert {str(folder) for folder in Path("sweep").glob("*/")} == set(points)
    for folder, expected in points.items():
        assert_continues(folder, expected)


@every_release
def test_a_stored_sweep_takes_another_seed_of_the_same_setting(stored, capfd):
    command, _ = stored["sweep"]
    assert main(command) == 0
    assert main([item.replace("seed=1,2", "seed=1,2,3") for item in command]) == 0
    assert "keeps its earlier" not in "".join(capfd.readouterr())
    sweep = collect_runs(Path("sweep"))
    # The resumed points keep any legacy values, which the new one doesn't have.
    assert len(sweep.points) == 3 and set(sweep.differing) - {*ADDED, *RETIRED} == {"seed"}
    assert sweep.shared["precision.name"] == "fp32"


@each("scores")
def test_a_stored_export_scores_as_it_did(stored, name):
    command, loss = stored["scores"][name]
    assert main(command) == 0
    assert json.loads(Path("score.json").read_text())["loss"] == pytest.approx(loss, rel=1e-5)


@every_release
def test_a_safetensors_export_keeps_its_names_and_bits(stored):
    export = ["task=export", "checkpoint.load=isolated", "export.format=safetensors"]
    assert main([*export, "export.out=again"]) == 0
    before, now = (load_file(f"{folder}/model.safetensors") for folder in ("safetensors", "again"))
    torch.testing.assert_close(now, before, rtol=0, atol=0)


@each("runs", "lora")
def test_a_peft_export_keeps_its_settings_names_and_bits(stored, name):
    export = ["task=export", f"checkpoint.load={name}", "model.lora.base=hf", "export.format=peft"]
    assert main([*export, "export.out=again"]) == 0
    folders = Path("peft"), Path("again")
    before, now = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(now, before, rtol=0, atol=0)
    before, now = (json.loads((folder / "adapter_config.json").read_text()) for folder in folders)
    del before["base_model_name_or_path"]  # the base has moved
    assert {key: now[key] for key in before} == before


@each("runs", "lora")
def test_a_merged_export_keeps_its_names_and_values(stored, name):
    export = ["task=export", f"checkpoint.load={name}", "model.lora.base=hf"]
    assert main([*export, "export.format=safetensors", "export.out=again"]) == 0
    before, now = (load_file(f"{folder}/model.safetensors") for folder in ("merged", "again"))
    torch.testing.assert_close(now, before, rtol=1e-5, atol=1e-8)


@each("runs", "conversations")
def test_conversations_are_prepared_to_the_same_bytes(stored, name):
    prepare = ["task=prepare", "data.path=chats.jsonl", "data.tokenizer=chat"]
    assert main([*prepare, "prepare.out=again/corpus"]) == 0
    for file in ("corpus.bin", "corpus.idx", "corpus.prompts"):
        assert Path("again", file).read_bytes() == Path("chats", file).read_bytes()


@each("runs", "zero_ema", "muon", "lora")
def test_pytorchs_converter_finds_the_same_tensors_in_a_new_checkpoint(stored, name):
    command, _ = stored["runs"][name]
    before = saved_tensors(last_checkpoint(name))
    assert main(command) == 0
    now = saved_tensors(last_checkpoint(name))
    assert {key: t.shape for key, t in now.items()} == {key: t.shape for key, t in before.items()}


@every_release
def test_every_released_key_still_exists(release):
    assert keys.flatten(EXPECTED[release]["defaults"]).keys() <= {*composed(), *RETIRED}


@each("presets")
def test_a_released_preset_keeps_what_it_trains(release, name):
    before, now = keys.flatten(EXPECTED[release]["presets"][name]), composed(f"+exp={name}")
    kept = {key: value for key, value in before.items() if not key.startswith(HOW_IT_RUNS)}
    if (kept["precision.name"], now["precision.name"]) == ("fp32", "auto"):  # the default changed
        del kept["precision.name"]
    now |= {f"generate.{k}": v for k, v in SAMPLING.items() if now[f"generate.{k}"] is None}
    now |= {key: retired.kept for key, retired in RETIRED.items()}
    assert {key: now[key] for key in kept} == kept


@each("api")
def test_a_released_name_keeps_its_documented_arguments_and_attributes(release, name):
    offered, value = EXPECTED[release]["api"][name], getattr(api, name)
    attributes, arguments = (
        [found for found in offered[kind] if found not in UNDOCUMENTED.get(name, "").split()]
        for kind in ("attributes", "arguments")
    )
    assert name in api.__all__
    assert not [attribute for attribute in attributes if not hasattr(value, attribute)]
    if name == "ModelConfig":  # its arguments are keywords, in any order
        assert set(offered["arguments"]) <= set(inspect.signature(value).parameters)
    elif arguments:
        assert list(inspect.signature(value).parameters)[: len(arguments)] == arguments
