"""The data of a resumed run: changed blend weights, and checkpoints that are older than a key."""

import re

from runner.__main__ import main
from runner.checkpoint.manifest import Manifest
from runner.data import iterators
from tests.support import last_checkpoint, refusal, tiny, train
from tests.support.corpora import json_lines, write, write_indexed

NEW_KEYS = ("data.format", "data.bos", "data.reset_positions")


def make_older(run_dir, new_keys=NEW_KEYS):
    """Remove from the last checkpoint what a release didn't store, by default 3644924."""
    manifest = Manifest.read(folder := last_checkpoint(run_dir))
    config = {key: value for key, value in manifest.config.items() if key not in new_keys}
    del manifest.state["blend"]
    manifest.model_copy(update={"config": config}).write(folder)


def test_each_source_continues_when_the_weights_change(tmp_path, capfd, monkeypatch):
    seen, collate = {}, iterators.collate

    def noting(dataset, indices):
        batch = collate(dataset, indices)
        seen.update(zip(indices, batch["tokens"][:, 0].tolist(), strict=True))
        return batch

    def read(run, weights, stop, *more):
        seen.clear()
        train(tmp_path / run, *keys, f"data.weights={weights}", f"train.stop_at={stop}", *more)
        return [seen[number] for number in sorted(seen) if number < 12 * stop]

    monkeypatch.setattr(iterators, "collate", noting)
    a, b = (write_indexed(tmp_path / f"{n}", [[list(range(n, n + 500))]]) for n in (1000, 2000))
    keys = f"data.path=[{a},{b}]", "data.split=[1,0,0]", "data.seq_len=4", "model.vocab_size=2500"
    keys += "model.layers=1", "train.steps=8"
    unbroken, allow = read("unbroken", "[1,1]", 8), "checkpoint.allow_data_change=true"
    samples = read("run", "[3,1]", 2)
    make_older(tmp_path / "run")
    changed = tiny(f"run_dir={tmp_path}/run", *keys, "data.weights=[1,3]")
    assert "allow_data_change" in refusal(capfd, *changed)
    samples += read("run", "[1,3]", 3, allow) + read("run", "[1,3]", 4)
    samples += read("run", "[1,1]", 6, allow)
    assert [sum(s < 2000 for s in samples[n : n + 24]) for n in (0, 24, 48)] == [18, 6, 12]
    for source in (1, 2):
        ours, theirs = ([s for s in run if s // 1000 == source] for run in (samples, unbroken))
        assert ours == theirs[:36]
    for step in (1, 3, 6):
        capfd.readouterr()
        assert main(["task=samples", f"run_dir={tmp_path}/run", f"samples.step={step}"]) == 0
        shown = re.findall(r"===\n<(\d+)>", capfd.readouterr().out)
        assert list(map(int, shown)) == samples[12 * step - 12 : 12 * step]


def test_an_older_run_keeps_training_on_its_folders_held_out_files(tmp_path):
    for name in ("train.jsonl", "test.jsonl"):
        write(tmp_path / "in" / name, json_lines(f"{name} {n}" for n in range(30)))
    keys = f"data.path={tmp_path}/in", "model.layers=1", "train.steps=2"
    expected = train(tmp_path / "unbroken", *keys, "data.split_by_name=false")
    train(tmp_path / "run", *keys, "data.split_by_name=false", "train.stop_at=1")
    make_older(tmp_path / "run", ["data.split_by_name"])
    assert train(tmp_path / "run", *keys) == expected
