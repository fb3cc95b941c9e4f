"""A run whose folder is deleted, locked or full, or whose memory runs out."""

import contextlib
import errno
import fcntl
import json
import resource
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.errors import InputError
from runner.tracking import metrics as metrics_module
from runner.tracking import run_folder
from runner.tracking.metrics import MetricsFile, last_value
from runner.tracking.run_folder import exclusive, is_locked
from runner.tracking.runs.states import job_states
from tests.support import metrics, refusal, tiny, train

OPTIMIZER = """
import shutil, torch
from pathlib import Path

class Meddling(torch.optim.AdamW):
    def __init__(self, groups, config):
        super().__init__(groups, config.lr)
        self.steps = 0

    def step(self):
        self.steps += 1
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if self.steps == 3 and rank == 0:
            {action}
        super().step()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def meddling(action, *overrides):
    """A run whose rank 0 runs the statement `action` in its third step."""
    Path("meddling.py").write_text(OPTIMIZER.format(action=action))
    return tiny("run_dir=run", "model.layers=1", "optim.name=meddling.py:Meddling", *overrides)


def only_message(capfd, arguments):
    capfd.readouterr()
    assert main(arguments) == 1
    [line] = capfd.readouterr().err.splitlines()
    return line


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past `size` fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_leaves_alone_the_run_that_has_replaced_its_folder(ranks, capfd):
    train("other", "model.layers=1", "checkpoint.every=2")
    replace = "Path('run').rename('gone'); shutil.rmtree('gone'); shutil.copytree('other', 'run')"
    saving = ("checkpoint.every=1", "checkpoint.keep=1", "checkpoint.background=false")
    said = only_message(capfd, meddling(replace, *saving, f"parallel.tp={ranks}"))
    assert "was deleted, moved or replaced" in said
    assert contents("run") == contents("other")


def test_a_full_disk_gives_one_message_and_status_has_the_new_length(capsys):
    train("run", "model.layers=1", "train.steps=2")
    longer = tiny("run_dir=run", "model.layers=1", "train.steps=100")
    with files_limited_to(20_000):
        said = only_message(capsys, longer)
    assert "run/metrics.jsonl failed: File too large" in said
    assert job_states([Path("run")])[Path("run")].config["train.steps"] == 100
    assert [row["step"] for row in train("run", "model.layers=1")] == [1, 2, 3, 4, 5, 6]


def test_results_and_records_that_cant_be_written_are_an_error(capsys):
    train("run", "model.layers=1", "train.steps=1")
    with files_limited_to(50):
        scoring = ["task=eval", "checkpoint.load=run", "eval.batches=1", "eval.out=out.json"]
        assert "writing out.json failed" in only_message(capsys, scoring)
        for record in Path("run/jobs").iterdir():
            record.unlink()
        finished = tiny("run_dir=run", "model.layers=1", "train.steps=1")
        assert "writing run/jobs/train" in only_message(capsys, finished)
    assert not Path("out.json").exists()


@pytest.mark.parametrize(
    ("action", "ranks"),
    [
        ("torch.empty(2**50)", 1),
        ("bytearray(2**50)", 1),
        ("raise torch.OutOfMemoryError('CUDA is full')", 2),
    ],
)
def test_running_out_of_memory_gives_one_message(action, ranks, capfd):
    said = only_message(capfd, meddling(action, f"parallel.tp={ranks}"))
    assert said.startswith("error: out of memory") and "train.micro_batch" in said


def test_the_lock_is_the_one_that_the_first_release_takes(capfd):
    Path("run").mkdir()
    assert not is_locked(Path("run")) and not Path("run/.lock").exists()
    with Path("run/.lock").open("a+") as file:
        with exclusive(Path("run")), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert is_locked(Path("run"))
        assert "is in use by" in refusal(capfd, *tiny("run_dir=run"))


def test_a_requeued_job_waits_for_a_stale_lock(monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with Path(".lock").open("w") as stale:
        fcntl.flock(stale, fcntl.LOCK_EX)
        threading.Timer(1, stale.close).start()
        with exclusive(Path()):
            assert stale.closed and is_locked(Path())


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def without_flock(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, "no locks here")

    monkeypatch.setattr(fcntl, "flock", unsupported)


def test_without_flock_a_second_launch_is_refused(without_flock, capfd):
    with exclusive(Path("run")):
        assert is_locked(Path("run"))
        assert "is in use by process" in refusal(capfd, *tiny("run_dir=run"))
    assert not is_locked(Path("run"))
    assert len(train("run", "model.layers=1", "train.steps=1")) == 1


def test_without_flock_a_killed_launch_leaves_no_lock(without_flock):
    killed = (
        "import filelock, os; (lease := filelock.SoftFileLease('.lease')).acquire(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed]).returncode == 9
    assert Path(".lease").exists() and not is_locked(Path())
    with exclusive(Path()):
        assert is_locked(Path())


def test_without_flock_another_host_holds_the_folder_while_it_is_alive(without_flock, monkeypatch):
    monkeypatch.setattr(run_folder, "LEASE_S", 1)
    monkeypatch.setattr(run_folder, "RENEWAL_S", 0.05)
    with exclusive(Path()):
        theirs = Path(".lease").read_text().replace(socket.gethostname(), "another-host")
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "another-host")
            with pytest.raises(InputError, match="is in use"), exclusive(Path()):
                pass
    Path(".lease").write_text(theirs)  # as after that host's crash
    with exclusive(Path()):
        assert "another-host" not in Path(".lease").read_text()


@pytest.mark.fast
def test_a_long_run_is_reopened_without_parsing_its_rows(monkeypatch):
    rows = [{"step": step, "train/loss": 1 / step} for step in range(1, 60_001)]
    rows[9]["valid/loss"], rows[19]["valid/loss"] = 3.0, 2.0
    lines = [json.dumps(row) + "\n" for row in rows]
    Path("metrics.jsonl").write_text("".join(lines) + '{"step": 60001, "valid/loss": 1')
    parsed, loads = [], json.loads
    monkeypatch.setattr(metrics_module.json, "loads", lambda text: parsed.append(1) or loads(text))
    assert last_value(Path(), "valid/loss") == 2.0
    for step in (60_000, 41_234):
        MetricsFile(Path(), step).close()
        assert Path("metrics.jsonl").read_text() == "".join(lines[:step])
    assert len(parsed) < 50


@pytest.mark.parametrize(
    ("reference", "ranks"),
    [("edited.py:sgd", 1), ("edited:sgd", 2)],
)
def test_a_sweep_runs_the_code_that_it_was_started_with(reference, ranks, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("edited.py").write_text(
        "import pathlib, torch\n"
        "def sgd(groups, config):\n"
        "    pathlib.Path('edited.py').write_text('raise SystemExit(\"the edit ran\")')\n"
        "    return torch.optim.SGD(groups, config.lr)\n"
    )
    small = ("run_dir=s", "model.layers=1", "train.steps=1", f"parallel.tp={ranks}")
    assert main(["-m", *tiny(*small, f"optim.name={reference}", "seed=1,2")]) == 0
    assert "the edit ran" in Path("edited.py").read_text() and len(metrics("s/seed-2")) == 1
