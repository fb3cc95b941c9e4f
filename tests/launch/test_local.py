"""Starting ranks on this machine, and every way in which they end."""

import contextlib
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.launch.rank_info import RankInfo, rank_info_from_environment
from runner.launch.signals import stop_requests
from runner.tracking.runs.states import job_states
from tests.support import last_checkpoint, metrics, refusal, tiny
from tests.support.launching import caught, environment, finish, order, runner, trapped, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    assert main(trapped(f"run_dir={run_dir}", "parallel.tp=2")) == 0
    return metrics(run_dir)


@pytest.fixture
def trap(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path))
    return tmp_path


@contextlib.contextmanager
def launched(folder, *arguments):
    """The command in a session of its own, as a terminal would hold it."""
    with subprocess.Popen(
        runner(*arguments),
        cwd=folder,
        env=environment(folder),
        stdout=subprocess.DEVNULL,
        stderr=(folder / "said").open("w"),
        start_new_session=True,
    ) as launcher:
        try:
            yield launcher
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def alive(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, member_of = path.read_text().rpartition(")")[2].split()[:4]
            if int(member_of) == session and state != "Z":
                found.append(int(path.parent.name))
    return found


def state_of(run_dir):
    return job_states([run_dir])[run_dir]


def test_one_rank_trains_in_the_calling_process(trap):
    order(trap)
    assert main(trapped(f"run_dir={trap / 'run'}")) == 0
    assert caught(trap) == os.getpid()
    assert state_of(trap / "run").state == "finished"


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("raise", "rank 3 failed: ValueError: the trap has sprung"),
        ("die", "rank 3 was killed by SIGKILL"),
        ("exit", "rank 3 exited with status 3"),
    ],
)
def test_the_first_cause_is_what_the_user_sees(trap, capfd, action, cause):
    order(trap, action)
    assert main(trapped(f"run_dir={trap / 'run'}", "parallel.tp=2", "parallel.pp=2")) == 1
    said = capfd.readouterr().err
    assert f"error: {cause}" in said and said.count("error: ") == 1 and "by peer" not in said
    assert (state := state_of(trap / "run")).state == "failed" and state.cause.startswith(cause)


def test_a_time_out_shows_where_the_hung_rank_is(trap, capfd):
    order(trap, "hang")
    assert main(trapped(f"run_dir={trap / 'run'}", "parallel.tp=2", "parallel.timeout_s=6")) == 1
    said = capfd.readouterr().err
    assert "error: rank 1 " in said
    assert "in hang_with_the_gil" in said.partition("rank 1 didn't end")[2]
    assert not Path(f"/proc/{caught(trap)}").exists()


def test_ctrl_c_saves_and_stops_a_whole_sweep(tmp_path, unbroken):
    sweep = ("-m", *trapped(f"run_dir={tmp_path}/sweep", "parallel.tp=2", "seed=1234,1"))
    first, second = tmp_path / "sweep/seed-1234", tmp_path / "sweep/seed-1"
    with launched(tmp_path, *sweep) as launcher:
        caught(tmp_path)
        assert (state_of(first).state, state_of(second).state) == ("running", "queued")
        os.killpg(launcher.pid, signal.SIGINT)
        order(tmp_path, "await a signal")
        assert launcher.wait() == 130
        until(lambda: not alive(launcher.pid), "all processes to end")
    assert "Traceback" not in (tmp_path / "said").read_text()
    assert last_checkpoint(first).name == "iter_0000004"
    assert (state_of(first).state, state_of(second).state) == ("stopped", "stopped")
    assert main(sweep) == 0
    assert metrics(first) == unbroken
    assert (state_of(first).restarts, state_of(second).restarts) == (1, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_in_a_points_last_step_stops_the_sweep(trap, ranks):
    order(trap, "press Ctrl-C")
    sweep = trapped(f"run_dir={trap}", f"parallel.tp={ranks}", "train.steps=3", "seed=1,2")
    assert main(["-m", *sweep]) == 130
    assert state_of(trap / "seed-1").state == "finished"
    assert "never started" in state_of(trap / "seed-2").cause


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with launched(tmp_path, *trapped("run_dir=run", "parallel.tp=2")) as launcher:
        caught(tmp_path)  # and never let go
        os.killpg(launcher.pid, signal.SIGINT)
        until(lambda: "Ctrl-C again" in (tmp_path / "said").read_text(), "the hint")
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait() == 130
        until(lambda: not alive(launcher.pid), "all processes to end")
    assert "Traceback" not in (tmp_path / "said").read_text()
    assert not list(tmp_path.glob("run/checkpoints/iter_*"))


def test_ctrl_c_during_the_imports_is_quiet(tmp_path):
    with launched(tmp_path, *trapped("run_dir=run", "parallel.tp=2")) as launcher:
        maps = Path(f"/proc/{launcher.pid}/maps")
        until(lambda: "libtorch" in maps.read_text(), "torch's import")
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait() == 130
        until(lambda: not alive(launcher.pid), "all processes to end")
    assert "Traceback" not in (tmp_path / "said").read_text()


def test_no_process_outlives_a_killed_launcher(tmp_path):
    order(tmp_path, "hang")
    with launched(tmp_path, *trapped("run_dir=run", "parallel.tp=2")) as launcher:
        assert caught(tmp_path) in alive(launcher.pid)
        launcher.kill()
        launcher.wait()
        until(lambda: not alive(launcher.pid), "all processes to end")
    assert state_of(tmp_path / "run").state == "stopped"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_closed_terminal_saves_the_run(tmp_path, ranks):
    terminal, device = pty.openpty()
    command = runner(*trapped("run_dir=run", f"parallel.tp={ranks}", "train.steps=1000"))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(tmp_path), start_new_session=True, **streams
    ) as launcher:
        try:
            os.close(device)
            caught(tmp_path)
            os.close(terminal)
            os.killpg(launcher.pid, signal.SIGHUP)  # as the shell does to each of its jobs
            order(tmp_path)
            assert launcher.wait(120) == 128 + signal.SIGHUP
        finally:
            launcher.kill()
    saved = int(last_checkpoint(tmp_path / "run").name.removeprefix("iter_"))
    assert 3 <= saved == len(metrics(tmp_path / "run")) < 1000


@pytest.mark.fast
def test_under_nohup_a_hang_up_is_still_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_requests() as received:
            signal.raise_signal(signal.SIGHUP)
            assert received() == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def torchrun(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    return finish(command, folder, environment(folder, GLOO_SOCKET_IFNAME="lo"))


def test_torchruns_ranks_refuse_a_folder_that_depends_on_their_clocks(tmp_path):
    (tmp_path / "late.py").write_text(
        "import os, sys, time\nfrom runner.__main__ import main\n"
        "time.sleep(2 * int(os.environ['RANK']))\nsys.exit(main())"
    )
    done = torchrun(tmp_path, "late.py", *tiny("parallel.tp=2", "run_dir=runs/${now:%H-%M-%S}"))
    assert done.returncode != 0 and "differs from rank 0's: rank 1 has run_dir=" in done.stderr
    assert not list(tmp_path.glob("runs/*/checkpoints"))


def test_torchruns_ranks_are_joined_and_share_a_default_folder(tmp_path, unbroken):
    order(tmp_path)
    done = torchrun(tmp_path, "-m", "runner", *trapped("parallel.tp=2"))
    assert done.returncode == 0, done.stderr
    [run_dir] = (tmp_path / "outputs").iterdir()
    assert metrics(run_dir) == unbroken and done.stdout.count("metrics.jsonl") == 1


def test_the_wrong_number_of_started_processes_is_refused(tmp_path, monkeypatch, capfd):
    variables = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = trapped(f"run_dir={tmp_path}", "parallel.tp=2")
    assert "3 processes were started" in refusal(capfd, *arguments)
    assert "without torchrun or srun" in refusal(capfd, "-m", *arguments, "seed=1,2")


@pytest.mark.fast
def test_sruns_tasks_are_ranks_but_a_batch_script_is_not(monkeypatch):
    for name, value in {"PROCID": 5, "NTASKS": 7, "LOCALID": 1, "NODEID": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert rank_info_from_environment() is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "7")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x2),3")
    assert rank_info_from_environment() == RankInfo(
        rank=5, world_size=7, local_rank=1, local_size=3
    )
