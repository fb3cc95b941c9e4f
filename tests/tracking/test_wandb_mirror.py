import contextlib
import json
import math
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.config import keys
from runner.config.schema import Config
from runner.tracking.logs import set_up_console
from runner.tracking.metrics import MetricsFile
from runner.tracking.runs.points import label
from runner.tracking.wandb_mirror import WandbMirror
from tests.support import metrics, refusal, tiny, train
from tests.support.wandb_runs import described, history, segments

KEY = "0" * 40
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def launch(run_dir, after=0, **wandb):
    """Yields a mirror, and a function that records steps as rank 0 does."""
    set_up_console(prints=True)
    run_dir.mkdir(exist_ok=True)
    changes = {f"wandb.{key}": value for key, value in {"wait_s": 120, **wandb}.items()}
    file = MetricsFile(run_dir, after)
    mirror = WandbMirror(keys.replace(Config(), changes), run_dir)

    def record(*steps, loss=1.0):
        for step in steps:
            file.write(row := {"step": step} | ({} if loss is None else {"train/loss": loss}))
            mirror.write(row)

    with contextlib.closing(file), contextlib.closing(mirror):
        yield mirror, record


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def processes_marked(mark):
    """The living processes that have `mark` in their environment, by id, with their names."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"TEST_MARK={mark}\0".encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "comm").read_text().strip()
    return found


def steps(rows):
    return [row["step"] for row in rows if "train/loss" in row]


@needs_proc
def test_four_ranks_and_three_restarts_make_one_run_with_every_step(tmp_path, server, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "71")
    command = ["parallel.tp=2", "parallel.pp=2", "train.steps=100000", "checkpoint.every=4"]
    command += ["wandb.wait_s=120", "wandb.group=sweep", "wandb.name=first"]
    train(run, *command, "train.stop_at=2")

    def interrupted(number):
        enough = len(metrics(run)) + 6

        def strike():
            until(lambda: (run / "metrics.jsonl").read_bytes().count(b"\n") >= enough)
            until(lambda: "wandb-core" in processes_marked(tmp_path).values())
            rank = next(p for p in multiprocessing.active_children() if p.name == "rank 0")
            os.kill(rank.pid, number)

        threading.Thread(target=strike, daemon=True).start()
        return main(tiny(f"run_dir={run}", *command))

    assert interrupted(signal.SIGKILL) == 1
    until(lambda: not processes_marked(tmp_path))
    assert interrupted(signal.SIGTERM) == 128 + signal.SIGTERM
    monkeypatch.setenv("SLURM_RESTART_COUNT", "3")
    rows = train(run, *command, f"train.stop_at={len(metrics(run)) + 2}")
    assert not processes_marked(tmp_path)

    newest = {row["step"]: row for row in history(run)}
    assert sorted(newest) == list(range(1, len(rows) + 1))
    assert [{key: newest[row["step"]][key] for key in row} for row in rows] == rows
    runs = described(run)
    assert len({run["run_id"] for run in runs}) == 1
    assert (runs[-1]["run_group"], runs[-1]["display_name"]) == ("sweep", "first")
    config = runs[-1]["config"]["update"]
    assert config["slurm"] == {"job_id": "71", "restart_count": "3"}
    assert (config["parallel"]["tp"], config["model"]["vocab_size"]) == (2, 257)
    assert "setup" not in config["launcher"]
    assert not server.runs, "without credentials nothing is sent"


def test_the_offline_line_uploads_replayed_steps_last(tmp_path, server, capfd, monkeypatch):
    run = tmp_path / "it's a run"
    with launch(run) as (_, record):
        record(*range(1, 301))
    # What kills leave: a record cut at the end of a block, and a segment without a record.
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    os.truncate(log, 2**15)
    (empty := run / "wandb" / "offline-run-20200101_000000-killed").mkdir()
    (empty / "run-killed.wandb").write_bytes(log.read_bytes()[:7])
    time.sleep(1)  # `wandb leet` can't open a segment that began in the same second as another
    with launch(run, after=1) as (mirror, record):
        record(2, 3, loss=2.0)
        record(4, loss=math.inf)
        mirror.write_samples(3, [("<script>", "é & \ud800")])
    out, err = capfd.readouterr()
    assert (len(out.splitlines()), err) == (2, "")
    (page,) = run.glob("wandb/offline-run-*/files/media/html/*")
    assert "<b>&lt;script&gt;</b>&#233; &amp;" in page.read_text()

    view, upload = re.findall("`(.*?)`", out.splitlines()[-1])
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    shown = subprocess.check_output(view.replace("leet", "leet inspect --summary", 1), shell=True)
    assert b"train/loss" in shown
    subprocess.run(upload, shell=True, cwd=tmp_path, check=True)
    uploaded = steps(server.history)
    assert len(uploaded) > 20 and uploaded == [*range(1, len(uploaded) - 2), 2, 3, 4]
    assert [row["train/loss"] for row in server.history[-5:-2]] == [1, 2, 2]
    assert server.summary["step"] == 4 and math.isnan(server.summary["train/loss"])


@needs_proc
def test_online_outlasts_a_sigterm_to_every_process(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    with launch(tmp_path / "run") as (_, record):
        record(1, 2)
    with launch(tmp_path / "run", after=2) as (mirror, record):
        record(3)
        until(lambda: mirror.worker.has_ended() or mirror.worker.joined)
        for process in processes_marked(tmp_path):
            os.kill(process, signal.SIGTERM)
        until(lambda: "wandb-core" not in processes_marked(tmp_path).values())
        record(4)
    assert steps(server.history) in ([1, 2, 3, 4], [1, 2, 3, 3, 4])
    assert server.runs[0]["project"] == "mine"
    assert not segments(tmp_path / "run")
    assert capfd.readouterr().err == ""


@needs_proc
def test_a_server_that_hangs_costs_no_step_and_a_bounded_wait(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("TEST_MARK", str(tmp_path))
    server.up.clear()
    with launch(tmp_path / "run") as (mirror, record):
        record(*range(1, 201))
        until(lambda: "wandb-core" in processes_marked(tmp_path).values())
        finish = mirror.worker.finish  # the offline worker after this one gets its full time
        mirror.worker.finish = lambda failed, wait_s: finish(failed, 0.5)
    assert "continues offline: it didn't finish within 0.5 s" in capfd.readouterr().err
    assert steps(history(tmp_path / "run")) == list(range(1, 201))
    until(lambda: not processes_marked(tmp_path))


def sync(run_dir):
    command = [sys.executable, "-m", "wandb", "sync", *run_dir.glob("wandb/offline-run-*")]
    subprocess.run(command, cwd=run_dir, check=True)


def test_no_secret_reaches_the_server(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for setting in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.delenv(f"WANDB_X_DISABLE_{setting}")
    monkeypatch.setenv("SLURM_JOB_PARTITION", "visible-partition")
    monkeypatch.setenv("SLURM_JWT", "hunter2")
    monkeypatch.setenv("SLURM_EXPORT_ENV", "ALL,TOKEN=hunter2")
    command = [
        "launcher.setup=['export TOKEN=hunter2']",
        "++launcher.sbatch.export='ALL,TOKEN=hunter2'",
        "launcher.python=env TOKEN=hunter2 python",
        "+hydra.job.env_set.TOKEN=hunter2",
        "wandb.wait_s=120",
    ]
    monkeypatch.setattr(sys, "argv", ["runner", *command])
    train(tmp_path / "run", *command)
    assert b"hunter2" not in server.received
    (metadata,) = tmp_path.glob("run/wandb/run-*/files/wandb-metadata.json")
    assert metadata.read_bytes() in server.received
    uploaded = json.loads(metadata.read_bytes())
    assert uploaded["slurm"] == {"job_partition": "visible-partition"}
    assert uploaded["args"][::4] == ["launcher.setup=...", "wandb.wait_s=120"]
    assert "hunter2" not in label({"launcher.setup": ["export TOKEN=hunter2"]})


def test_a_deleted_run_is_replaced_by_one_with_every_step(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with launch(run := tmp_path / "run") as (_, record):
        record(1, 2)
    server.delete_run()
    with launch(run, after=2) as (_, record):
        record(3)
    assert "was deleted" in capfd.readouterr().err
    assert steps(server.history) == [1, 2, 3]
    assert (run / "wandb/run_id").read_text() == server.runs[0]["name"] not in server.deleted


def test_a_slow_server_keeps_the_run(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with launch(run := tmp_path / "run") as (_, record):
        record(1)
    server.up.clear()
    with launch(run, after=1) as (_, record):
        record(2)
        until(lambda: len(list(run.glob("wandb/run-*"))) == 3)  # the first try has timed out
        server.up.set()
    assert steps(server.history) == [1, 2] and capfd.readouterr().err == ""
    assert {sent["name"] for sent in server.runs} - {None} == {(run / "wandb/run_id").read_text()}


def test_rows_that_the_server_refuses_are_kept_for_a_sync(tmp_path, server, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with launch(run := tmp_path / "run") as (_, record):
        record(1, 2)
    server.refuses_rows = True
    with launch(run, after=2) as (_, record):
        record(3, 4)
    assert re.search("warning: .*offline.*403", capfd.readouterr().err)
    server.refuses_rows = False
    sync(run)
    assert steps(server.history) == [1, 2, 3, 4]


def test_a_sync_after_an_online_launch_repeats_nothing(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for step, mode in enumerate(["offline", "online", "offline"], 1):
        with launch(tmp_path / "run", after=step - 1, mode=mode) as (_, record):
            record(step)
    sync(tmp_path / "run")
    assert (steps(server.history), server.summary["step"]) == ([1, 2, 3], 3)


def test_a_run_of_an_agent_is_resumed_without_it(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with monkeypatch.context() as agent:
        for name, value in {"SWEEP_ID": "sweep1", "RUN_ID": "trial1", "ENTITY": "team"}.items():
            agent.setenv(f"WANDB_{name}", value)
        agent.setenv("WANDB_PROJECT", "search")
        with launch(tmp_path / "run") as (_, record):
            record(1)
    server.runs.clear()
    with launch(tmp_path / "run", after=1) as (_, record):
        record(2)
    assert (server.runs[0]["name"], server.runs[0]["project"]) == ("trial1", "search")
    assert steps(server.history) == [1, 2]


def test_a_step_without_a_loss_is_logged_without_one(tmp_path, server):
    with launch(tmp_path / "run") as (_, record):
        record(1)
        record(2, loss=None)
    assert [row.get("train/loss") for row in history(tmp_path / "run")] == [1, None]


def test_a_failed_run_is_marked_as_failed(tmp_path, server):
    with pytest.raises(ZeroDivisionError), launch(tmp_path / "run") as (mirror, record):
        record(1)
        until(lambda: mirror.worker.has_ended() or mirror.worker.joined)
        raise ZeroDivisionError
    (records,) = segments(tmp_path / "run")
    assert [r["exit"]["exit_code"] for r in records if r["type"] == "exit"] == [1]


@pytest.mark.parametrize(
    ("source", "wait_s", "cause"),
    [
        ("raise ImportError('no protobuf')", 120, "no protobuf"),
        ("import os; os._exit(9)", 120, "status 9"),
        ("import time; time.sleep(1000)", 0.2, "wandb.wait_s"),
    ],
)
def test_a_broken_wandb_is_a_warning(tmp_path, server, capfd, monkeypatch, source, wait_s, cause):
    (tmp_path / "wandb.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with launch(tmp_path / "run", mode="offline", wait_s=wait_s) as (_, record):
        record(1, 2)
    (warning,) = capfd.readouterr().err.splitlines()
    assert cause in warning


@pytest.mark.fast
def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, capfd):
    (tmp_path / "wandb").touch()
    with launch(tmp_path, mode="offline") as (mirror, record):
        record(1, 2)
        mirror.write_samples(2, [("a", "b")])
    assert capfd.readouterr().err.count("wandb is off") == 1


@pytest.mark.fast
def test_disabled_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with launch(tmp_path) as (mirror, record):
        record(1)
        mirror.write_samples(1, [("a", "b")])
    assert os.listdir(tmp_path) == ["metrics.jsonl"]  # noqa: PTH208


@pytest.mark.fast
@pytest.mark.parametrize(
    ("key", "variable", "chosen"),
    [
        ("auto", "", "auto"),
        ("auto", "offline", "offline"),
        ("auto", "dryrun", "offline"),
        ("auto", "online", "online"),
        ("offline", "online", "offline"),
    ],
)
def test_the_key_wins_over_the_environment(monkeypatch, key, variable, chosen):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert keys.replace(Config(), {"wandb.mode": key}).wandb.chosen_mode == chosen


def test_credentials_in_netrc_upload_nothing(tmp_path, server, capfd):
    (tmp_path / "netrc").write_text(
        f"machine 127.0.0.1:{server.server_port}\n  login user\n  password {KEY}\n"
    )
    with launch(tmp_path / "run", group="sweep", name="seed=1") as (_, record):
        record(1)
    (line,) = capfd.readouterr().out.splitlines()
    assert "wandb is offline" in line and "wandb.mode=online" in line
    assert not server.received
    with launch(tmp_path / "run", after=1, mode="online") as (_, record):
        record(2)
    assert steps(server.history) == [1, 2]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("first", "later", "mode"),
    [
        ({"MODE": "offline", "API_KEY": KEY}, {"API_KEY": KEY}, "offline"),
        ({"MODE": "disabled"}, {"API_KEY": KEY}, "disabled"),
        ({}, {"PROJECT": "mine"}, "offline"),
        ({"PROJECT": "mine"}, {}, "auto"),
        ({"API_KEY": KEY}, {"MODE": "offline"}, "offline"),
        ({}, {"MODE": "online"}, "online"),
    ],
)
def test_a_resumed_run_keeps_its_mode(tmp_path, server, monkeypatch, first, later, mode):
    monkeypatch.setattr("runner.tracking.wandb_mirror._Worker", lambda *_: None)
    for step, variables in enumerate([first, later]):
        with monkeypatch.context() as context:
            for name, value in variables.items():
                context.setenv(f"WANDB_{name}", value)
            with launch(tmp_path / "run", after=step) as (mirror, record):
                record(step + 1)
                chosen = mirror.mode
    assert chosen == mode


@pytest.mark.fast
@pytest.mark.parametrize(("last", "mode"), [("offline-run", "offline"), ("run", "auto")])
def test_an_older_run_keeps_the_mode_of_its_last_launch(tmp_path, server, monkeypatch, last, mode):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for name in ("run-20260101_1-a", "offline-run-20260102_1-a", f"{last}-20260103_1-a"):
        (tmp_path / "wandb" / name).mkdir(parents=True)
    assert WandbMirror(Config(), tmp_path).mode == mode


def test_a_project_that_wandb_would_refuse_is_refused_first(capfd):
    assert "wandb.project=a/b: wandb allows none of" in refusal(capfd, "wandb.project=a/b")
