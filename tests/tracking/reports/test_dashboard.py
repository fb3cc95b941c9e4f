import json
import subprocess
import sys

from runner.__main__ import main
from runner.config import keys
from runner.tracking.reports.panels import USUAL_KEYS
from tests.support import ROOT, refusal, tiny
from tests.support.run_folders import write_point
from tests.support.wandb_runs import described, history

GROUP = 'lr="it\'s" + 1'


def dashboard(server, *arguments):
    """The view that the real client sends. In a process of its own, as wandb keeps state."""
    command = [sys.executable, "-m", "runner", "task=dashboard", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "created the workspace http://127.0.0.1" in done.stdout, done.stderr
    section = json.loads(server.views[-1]["spec"])["section"]
    sections = section["panelBankConfig"]["sections"]
    panels = [panel["config"] for section in sections for panel in section["panels"]]
    return panels, json.dumps(section["runSets"][0]["filters"])


def test_panels_show_what_a_real_run_logged(tmp_path, server, monkeypatch):
    sweep = tmp_path / "sweep"
    options = ["precision=fp16", "ema.decay=0.9", "train.steps=2", "wandb.wait_s=120"]
    options += ["wandb.project=mine", f"wandb.group={json.dumps(GROUP)}", "optim.lr=0.1,0.01"]
    assert main(["-m", *tiny(f"run_dir={sweep}", *options)]) == 0
    runs = sorted(sweep.glob("optim.lr*"))
    assert len({described(run)[0]["run_id"] for run in runs}) == 2
    logged = {key for row in history(runs[0]) for key in row if not key.startswith("_")}
    config = keys.flatten(described(runs[0])[0]["config"]["update"])

    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    panels, filters = dashboard(server, f"run_dir={sweep}")
    assert (server.views[0]["entityName"], server.views[0]["projectName"]) == ("team", "mine")
    assert json.dumps(GROUP) in filters
    charted = {key for panel in panels for key in panel.get("metrics", [])}
    assert charted == logged - {"step", "samples", "tokens", "flops", "parameters", "test/loss"}
    assert {"valid/ema_loss", "train/loss_scale", "perf/peak_memory_mib"} <= charted
    axes = {panel[axis] for panel in panels for axis in ("xAxis", "yAxis") if axis in panel}
    assert {axis.removeprefix("summary:") for axis in axes} <= logged
    columns = [column["accessor"] for panel in panels for column in panel.get("columns", [])]
    assert columns == ["config:optim.value.lr", "summary:valid/loss"] and "optim.lr" in config

    assert set(USUAL_KEYS) <= logged, "a project's dashboard charts these without seeing a run"


def test_a_run_without_a_group_is_picked_by_its_id(tmp_path, server, monkeypatch):
    write_point(tmp_path / "run", {}, [3], "stopped")
    (tmp_path / "run" / "wandb").mkdir()
    (tmp_path / "run" / "wandb" / "run_id").write_text("c0ffee")
    (tmp_path / "run" / "wandb" / "samples.jsonl").write_text("{}\n")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    panels, filters = dashboard(server, f"run_dir={tmp_path}/run", "wandb.entity=lab")
    assert '["c0ffee"]' in filters and server.views[0]["entityName"] == "lab"
    assert panels[-1]["mediaKeys"] == ["generated"]


def test_offline_it_says_so_and_writes_the_report(tmp_path, capfd):
    write_point(tmp_path / "a", {"seed": 1}, [3, 2, 1])
    (tmp_path / "a" / "wandb" / "offline-run-1").mkdir(parents=True)
    assert main(["task=dashboard", f"run_dir={tmp_path}", "wandb.mode=offline"]) == 0
    said = capfd.readouterr().out
    assert said.startswith("No workspace was created")
    assert f"wandb sync {tmp_path}/*/wandb/offline-run-*" in said
    assert (tmp_path / "report.html").exists()


def test_online_needs_credentials(server, capfd):
    assert "wandb login" in refusal(capfd, "task=dashboard", "wandb.mode=online")
    assert not server.views
