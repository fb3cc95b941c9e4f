"""What a resume reads from disk, and how the index grows."""

import json
from pathlib import Path

import pytest

from runner.checkpoint import tensors
from runner.config.request import Request
from runner.job.build import start_trainer
from runner.job.prepare import prepare_job
from tests.support import last_checkpoint, tiny_config, train


def records_read(job, mesh):
    read, records = tensors._read, []

    def recording(folder, piece, index):
        records.extend([(piece.file, piece.start_of(index))] if piece.size else [])
        return read(folder, piece, index)

    tensors._read = recording
    start_trainer(job, mesh)
    return [record for rank in mesh.host.all_gather_object(records) for record in rank]


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp=2 parallel.pp=2 ema.decay=0.9",
        "parallel.dp=2 parallel.tp=2 ddp=fsdp",
        "parallel.dp=3 optim.zero=true",
    ],
)
def test_a_resume_reads_each_stored_piece_once(layout, tmp_path):
    run = ("model.layers=2", *layout.split())
    train(tmp_path, *run, "train.stop_at=1")
    groups = json.loads((last_checkpoint(tmp_path) / "manifest.json").read_text())["tensor_groups"]
    stored = sum(len(group["names"]) * len(group["pieces"]) for group in groups if group["shape"])
    records = prepare_job(Request(tiny_config(*run, f"run_dir={tmp_path}"))).run(records_read)
    assert len(records) == len(set(records)) == stored


def test_the_index_lists_the_boxes_of_like_layers_once(tmp_path):
    def boxes(layers):
        run = tmp_path / str(layers)
        train(run, f"model.layers={layers}", "parallel.dp=2", "ddp=fsdp", "train.steps=1")
        manifest = json.loads((last_checkpoint(run) / "manifest.json").read_text())
        return sum(len(group["pieces"]) for group in manifest["tensor_groups"])

    assert boxes(1) == boxes(4)


@pytest.mark.parametrize("adapters", [[], ["model.lora.rank=2"]], ids=["plain", "with adapters"])
def test_a_resume_reads_the_manifest_once(adapters, tmp_path, monkeypatch):
    run = ("model.layers=1", "train.steps=2", *adapters)
    train(tmp_path, *run, "train.stop_at=1")
    read, names = Path.read_bytes, []
    monkeypatch.setattr(Path, "read_bytes", lambda path: names.append(path.name) or read(path))
    assert len(train(tmp_path, *run)) == 2
    assert names.count("manifest.json") == 1
