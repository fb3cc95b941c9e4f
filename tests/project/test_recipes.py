"""The commands of docs/recipes.md, as they stand there but shorter, and their reports."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from runner.__main__ import main
from tests.support import ROOT, metrics

PAGE = (ROOT / "docs/recipes.md").read_text()
COMMANDS = dict(re.findall(r"^## (.+)\n\n```sh\npython -m runner ([^`]+)```", PAGE, re.M))


def cook(title, *shorter):
    """The last row of each run by its folder's name, and the report."""
    words = shlex.split(COMMANDS[title].replace("\\\n", " "))
    assert main([*words, "device=cpu", "eval.batches=1", *shorter]) == 0
    (run_dir,) = (word.partition("=")[2] for word in words if word.startswith("run_dir="))
    assert main(["task=report", f"run_dir={run_dir}"]) == 0
    runs = {path.parent.name: metrics(path.parent) for path in Path(run_dir).rglob("metrics.jsonl")}
    return runs, Path(run_dir, "report.html").read_text()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.fast
def test_every_command_on_the_page_is_run_here():
    assert len(COMMANDS) == PAGE.count("```sh") == 3


def test_the_optimizer_ablation():
    runs, report = cook("An optimizer ablation", "train.steps=3", "data.seq_len=8")
    losses = {name: rows[-1]["valid/loss"] for name, rows in runs.items()}
    assert len(set(losses.values())) == 8
    (winner,) = re.findall(r'winner" [^>]*title="optim.name=(\w+) optim.lr=([\d.]+):', report)
    assert min(losses, key=losses.get) == f"optim.lr-{winner[1]}_optim.name-{winner[0]}"


def test_the_annealed_run():
    for name, source in {"web": "data", "curated": "models", "held_out": "design"}.items():
        Path(f"{name}.txt").write_text((ROOT / f"docs/{source}.md").read_text())
    runs, report = cook(
        "An annealed run", "train.tokens_per_parameter=0.4", "schedule.warmup_steps=1"
    )
    rows = runs["annealed"]
    assert set(np.diff([row["tokens"] for row in rows])) == {2048}
    assert np.diff([row["samples"] for row in rows])[[0, -1]].tolist() == [32, 8]
    assert rows[-1]["train/lr"] == 0 and "valid/curated/loss" in report


def test_the_scaling_study():
    shorter = "train.tokens_per_parameter=0.01", "data.seq_len=8", "schedule.warmup_steps=0"
    runs, report = cook("A scaling study", *shorter, "schedule.name=constant")
    ends = [rows[-1] for rows in runs.values()]
    assert len(ends) == 4
    assert all(0 <= end["tokens"] - 0.01 * end["parameters"] < 32 * 8 for end in ends)
    slope, _ = np.polyfit(*np.log([[end["flops"], end["valid/loss"]] for end in ends]).T, 1)
    assert f"× C^{slope:.4f}" in report and "by vars.width" in report
