"""Revisions, the cache and failures of the Hugging Face hub, against a stand-in on loopback."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file

from runner.__main__ import main
from runner.cli.validation import validate
from runner.config.schema import Config
from runner.errors import InputError
from runner.job.prepare import fetch, prepare_job
from runner.tokenizers.tokenizer import load_tokenizer
from tests.support import refusal
from tests.support.hub import HANG_UP, NAME, NEW, OLD
from tests.support.tokenizer_folders import TEMPLATE, write_files


def assert_exports(source, folder, out):
    assert main(["task=export", f"model.pretrained={source}", f"export.out={out}"]) == 0
    expected = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
    assert load_tokenizer(out).settings["chat_template"] == TEMPLATE
    assert (out / "generation_config.json").exists()


@pytest.mark.parametrize("explains", [True, False], ids=["the hub", "a mirror's plain 404"])
@pytest.mark.parametrize(("revision", "commit"), [("", OLD), ("@v2", NEW), (f"@{NEW}", NEW)])
def test_a_revision_chooses_the_commit(hub, revision, commit, explains, tmp_path):
    hub.explains = explains
    assert_exports(NAME + revision, hub.commits[commit], tmp_path / "out")


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "no network"])
def test_a_downloaded_sharded_model_needs_no_hub(hub, offline, tmp_path, monkeypatch):
    hub.refs["main"] = NEW
    for file in hub.commits[NEW].iterdir():  # as `hf download` does
        huggingface_hub.hf_hub_download(NAME, file.name)
    hub.failures["*"] = HANG_UP
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert_exports(NAME, hub.commits[NEW], tmp_path / "out")


@pytest.mark.fast
@pytest.mark.parametrize("status", [503, 429, 403, HANG_UP])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_failed_download_is_never_taken_for_an_absent_file(hub, file, status, monkeypatch):
    hub.failures[file] = status
    for offline in (False, False, True):  # nor on later tries, with some files cached by then
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(InputError, match=file):
            load_tokenizer(NAME)


def go_down(hub, offline, monkeypatch):
    hub.failures["*"] = HANG_UP
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)


@pytest.mark.fast
@pytest.mark.parametrize("offline", [True, False], ids=["offline", "no network"])
@pytest.mark.parametrize(
    ("cached", "missing"),
    [
        (["tokenizer.json"], "tokenizer_config.json"),
        (["tokenizer.json", "config.json", "model.safetensors"], "tokenizer_config.json"),
        (["tokenizer.json", "config.json", "tokenizer_config.json"], "special_tokens_map.json"),
    ],
)
def test_a_partly_cached_tokenizer_is_refused(hub, cached, missing, offline, monkeypatch):
    for file in cached:
        huggingface_hub.hf_hub_download(NAME, file)
    go_down(hub, offline, monkeypatch)
    with pytest.raises(InputError, match=f"its {missing} is not cached"):
        load_tokenizer(NAME)


@pytest.mark.parametrize("left_out", ["chat_template.jinja", "generation_config.json"])
def test_the_clients_list_of_files_tells_what_a_cache_lacks(hub, left_out, monkeypatch, capfd):
    huggingface_hub.snapshot_download(NAME, revision=OLD, ignore_patterns=left_out)
    go_down(hub, True, monkeypatch)
    message = refusal(capfd, "task=generate", f"model.pretrained={NAME}@{OLD}", "generate.prompt=a")
    assert f"its {left_out} is not cached" in message


@pytest.mark.fast
@pytest.mark.parametrize("explains", [True, False], ids=["the hub", "a mirror's plain 404"])
def test_a_tokenizer_that_was_used_once_needs_no_hub(hub, explains, monkeypatch):
    hub.explains = explains
    online = load_tokenizer(NAME)
    go_down(hub, True, monkeypatch)
    assert load_tokenizer(NAME).digest == online.digest


def test_a_head_of_its_own_is_found_before_the_weights_are_cached(hub, tmp_path):
    folder = shutil.copytree(hub.commits[OLD], tmp_path / "merged")
    config = json.loads((folder / "config.json").read_text())
    write_files(folder, {"config.json": config | {"tie_word_embeddings": True}})
    hub.commits = {OLD: folder}
    assert_exports(NAME, folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (f"{NAME}@v3", "no such revision"),
        (f"{NAME}@", "after the @"),
        ("someone/else", "doesn't know it"),
        ("not a name", "valid hub id"),
    ],
)
def test_a_wrong_name_or_revision_is_named(hub, source, said, capfd):
    assert said in refusal(capfd, f"model.pretrained={source}")


@pytest.mark.fast
@pytest.mark.parametrize("key", ["model.pretrained", "data.tokenizer"])
def test_a_queued_job_uses_the_commit_that_was_submitted(hub, key, tmp_path, monkeypatch):
    tree = Config(run_dir=str(tmp_path / "run")).model_dump()
    section, name = key.split(".")
    tree[section][name], tree["launcher"]["name"], tree["device"] = NAME, "slurm", "cpu"
    tree["data"]["seq_len"] = 8
    submitted = validate(tree, [f"{key}={NAME}"])
    fetch(submitted) or load_tokenizer(submitted.config.data.tokenizer)
    hub.refs["main"] = NEW
    huggingface_hub.hf_hub_download(NAME, "config.json")  # moves the cache's main
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job = prepare_job(submitted)
    assert job.config.data.tokenizer == f"{NAME}@{OLD}"
    files = job.source.files if job.source else ()
    assert [file.parent.name for file in files] == ([OLD] if section == "model" else [])


def test_a_run_records_its_commit_and_resumes_without_the_hub(hub, tmp_path):
    write_files(tmp_path, {"a.txt": "the small cat sleeps " * 40})
    command = [f"model.pretrained={NAME}", f"data.tokenizer={NAME}", f"run_dir={tmp_path}/run"]
    command += [f"data.path={tmp_path}/a.txt", "data.split=[1,0,0]", "data.seq_len=8"]
    assert main([*command, "train.steps=1"]) == 0
    shutil.rmtree(tmp_path / "hub")
    hub.failures["*"] = 503
    assert main([*command, "train.steps=2"]) == 0
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert recorded["model"]["pretrained"] == recorded["data"]["tokenizer"] == f"{NAME}@{OLD}"
