"""Jobs on a real Slurm of two nodes. The scenarios wait a lot, so several run side by side."""

import json
import math
import os
import shlex
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import yaml

from benchmarks import elastic
from benchmarks.runs import rows_of
from runner.__main__ import main
from runner.tracking.runs.states import ACTIVE, job_states, points_of
from tests.support import ROOT, assert_same_run, last_checkpoint, metrics, saved_tensors, tiny
from tests.support.cluster import private_cluster
from tests.support.launching import TRAP, caught, environment, finish, order, runner, trapped, until
from tests.support.wandb_runs import described, history

pytestmark = pytest.mark.slurm

SCENARIOS = {}
AT_ONCE = 5  # more would starve the tests that run beside these, and fill a laptop's memory
LAYOUTS = {"one": (), "tp2": ("parallel.tp=2",), "tp2_pp2": ("parallel.tp=2", "parallel.pp=2")}
HOSTILE = 'it\'s "a" $(touch pwned); `touch pwned` 100%j #x: é'


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@pytest.fixture(scope="module")
def cluster():
    with private_cluster() as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def played(cluster, request, tmp_path_factory):
    """Each selected scenario's future."""
    unbroken = tmp_path_factory.mktemp("unbroken")
    for name, layout in LAYOUTS.items():
        assert main(trapped(f"run_dir={unbroken / name}", *layout)) == 0
    selected = {item.name for item in request.session.items}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            name: pool.submit(play, User(tmp_path_factory.mktemp("user"), unbroken))
            for name, play in SCENARIOS.items()
            if f"test_on_the_cluster[{name}]" in selected
        }


class User:
    def __init__(self, folder, unbroken):
        self.folder, self.unbroken, self.run_dir = folder, unbroken, folder / "run"
        self.env = environment(folder)

    def run(self, *command, status=0):
        done = finish(command, self.folder, self.env)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def submit(self, *overrides, flags=(), status=0):
        arguments = trapped("launcher=slurm", "run_dir=run", *overrides)
        return self.run(*runner(*flags, *arguments), status=status)

    def shim(self, program, script):
        """Put `script` before the real `program`, which it finds as $real. Calls are recorded."""
        (path := self.folder / "shims" / program).parent.mkdir(exist_ok=True)
        record = f'echo "$*" >>{path}.calls'
        path.write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{record}\n{script}\n")
        path.chmod(0o755)
        self.env["PATH"] = f"{path.parent}:{self.env['PATH']}"

    def calls(self, program):
        return (self.folder / "shims" / f"{program}.calls").read_text().splitlines()

    def status(self):
        return self.run(*runner("task=status", "run_dir=run"))

    def state(self):
        return job_states([self.run_dir])[self.run_dir]

    @property
    def job(self):
        return self.state().slurm_id

    def slurm_says(self, field="State", job=None):
        return self.run("squeue", "-h", "-t", "all", "-O", field, "-j", job or self.job).strip()

    def end(self):
        until(lambda: self.state().state not in ACTIVE, "the job's end")
        return self.state()

    def assert_unbroken(self, layout, restarts, run_dir=None):
        if run_dir is None:
            state, run_dir = self.end(), self.run_dir
            assert (state.state, state.restarts) == ("finished", restarts), state.log.read_text()
            assert self.slurm_says() == "COMPLETED"
        assert metrics(run_dir) == metrics(self.unbroken / layout)
        expected = shutil.copytree(self.unbroken / layout, self.folder / "expected")
        ours, theirs = (saved_tensors(last_checkpoint(run)) for run in (run_dir, expected))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    def assert_resumed_from_a_save(self):
        assert "from step 4 of" in (self.run_dir / "logs" / "rank_0.log").read_text()


@scenario
def an_elastic_run_shrinks_and_grows_with_the_unbroken_checksums(user):
    events = (
        elastic.Event(elastic.PREEMPTED, ("n3",), left=2),
        elastic.Event(elastic.LOST, ("n1",), left=1),
        elastic.Event(elastic.REQUEUED, ("n1", "n3"), left=3),
    )
    story = elastic.Story(("n1", "n2", "n3"), 1, micro_batches=5, steps_per_start=16, events=events)
    with private_cluster(**story.site) as variables:
        rows = elastic.play(story, elastic.Cluster(variables, user.folder))
    assert not elastic.differences(story, rows, rows_of(*story.run))
    assert not list(user.run_dir.glob("jobs/*.excluded.json"))  # Slurm itself had the node down
    shutil.rmtree(user.run_dir)  # its cluster is gone


@scenario
def a_node_whose_gpu_failed_is_left_out_beside_the_users_own(user):
    """The last rank's GPU fails, on n2. It is in an array, whose other job keeps the node."""
    order(user.folder, "lose the GPU")
    job = ("parallel.dp=auto", "launcher.nodes=[1,3]", "launcher.tasks_per_node=1")
    job += ("launcher.sbatch.exclude=n3", "launcher.sbatch.hold=true")
    job += ("checkpoint.every=2", "checkpoint.background=false", "seed=1234,2")
    with private_cluster(NODE_NAMES="n1 n2 n3") as variables:
        user.env |= variables
        user.submit(*job, flags=["-m"])
        user.run("scontrol", "release", "1_0")
        until(lambda: user.slurm_says(job="1_0") in ("COMPLETED", "FAILED"), "the job's end")
        assert user.slurm_says("State,NodeList", "1_0").split() == ["COMPLETED", "n1"]
        excluded = [user.run("squeue", "-h", "-t", "all", "-o", "%x", "-j", f"1_{i}") for i in "01"]
        assert excluded == ["n[2-3]\n", "n3\n"]
        assert "seed=1234 leaves out node n2: rank 1 failed: AcceleratorError" in user.status()
        again = user.submit(*job, "train.steps=8", "launcher.dry_run=true", flags=["-m"])
        assert "#SBATCH --exclude=n3,n2\n" in again
    assert_same_run(metrics(user.run_dir / "seed-1234"), metrics(user.unbroken / "one"))
    shutil.rmtree(user.run_dir)


@scenario
def points_of_1_2_and_4_tasks_match_the_local_runs(user):
    del user.env["TRAP"]
    sweep = ("parallel.tp=1,2", "parallel.pp=1,2", "launcher.tasks_per_node=2")
    sweep += (f"run_dir={HOSTILE}", "launcher.sbatch.comment='$(touch pwned) #1'")
    said = user.submit(*sweep, "launcher.max_parallel=1", flags=["-m"])
    states = job_states(points_of(user.folder / HOSTILE))
    jobs = {tuple(state.swept.values()): state.slurm_id for state in states.values()}
    assert all(f"job {job} " in said for job in jobs.values())
    assert user.submit(*sweep, "launcher.wait=true", flags=["-m"]).count("is already") == 4

    sizes = {
        point: user.slurm_says("NumNodes,NumTasks", job).split() for point, job in jobs.items()
    }
    assert sizes == {(1, 1): ["1", "1"], (1, 2): ["1", "2"], (2, 1): ["1", "2"], (2, 2): ["2", "4"]}
    assert jobs[1, 2].replace("_0", "_1") == jobs[2, 1]  # one array
    assert user.slurm_says("Comment:50", jobs[1, 1]) == "$(touch pwned) #1"
    assert not list(user.folder.rglob("pwned"))
    for folder, state in job_states(states).items():
        assert state.state == "finished" and "step 6/6" in state.log.read_text()
        assert_same_run(metrics(folder), metrics(user.unbroken / "one"))
        assert (
            yaml.safe_load((folder / "config.yaml").read_text())["checkpoint"]["every_minutes"]
            == 30
        )
    user.assert_unbroken("tp2_pp2", 0, user.folder / HOSTILE / "parallel.pp-2_parallel.tp-2")


def preempt(user, partition, node, *overrides):
    place = (f"launcher.partition={partition}", f"launcher.sbatch.nodelist={node}")
    user.submit(*place, "launcher.gpus_per_node=2", *overrides)
    caught(user.folder)
    user.run("sbatch", "--gpus-per-node=2", f"--nodelist={node}", "--wrap=true")


@scenario
def a_preempted_job_resumes_exactly(user):
    preempt(user, "scavenge", "127.0.0.1", "parallel.tp=2")
    order(user.folder, "await a signal")
    user.assert_unbroken("tp2", restarts=1)
    user.assert_resumed_from_a_save()
    assert "Slurm ended it due to preemption" in user.state().log.read_text()


@scenario
def a_job_with_a_grace_time_requeues_early(user):
    preempt(user, "graceful", "127.0.0.2")
    order(user.folder, "await a signal")
    user.assert_unbroken("one", restarts=1)
    assert "requeued after SIGTERM" in user.state().log.read_text()

    # Slurm 24.05 and later requeue a job that has exited in its grace time, and 22.05 doesn't.
    # So a shim gives a newer version, and the test does the requeueing.
    newer = User(user.folder / "newer", user.unbroken)
    newer.folder.mkdir()
    newer.shim("scontrol", '[[ $1 == --version ]] && echo slurm 25.11.0 || exec $real "$@"')
    preempt(newer, "graceful", "127.0.0.2")
    order(newer.folder, "await a signal")
    newer.end()
    assert not any(call.startswith("requeue") for call in newer.calls("scontrol"))
    newer.run("scontrol", "requeue", newer.job)
    newer.assert_unbroken("one", restarts=1)

    newer.run("scontrol", "requeuehold", newer.job)  # as Slurm would after a stale preemption
    assert newer.state().state == "finished"
    newer.run("scontrol", "release", newer.job)
    until(lambda: newer.slurm_says() == "COMPLETED", "the needless start")
    assert newer.state().restarts == 1 and "nothing to do" in newer.state().log.read_text()


@scenario
def a_signal_to_one_rank_requeues_into_the_same_wandb_run(user):
    user.submit("parallel.tp=2", "launcher.tasks_per_node=1", "wandb.mode=offline")
    os.kill(caught(user.folder), signal.SIGUSR2)
    order(user.folder)
    user.assert_unbroken("tp2", restarts=1)
    user.assert_resumed_from_a_save()
    first, second = described(user.run_dir)
    assert first["run_id"] == second["run_id"]
    told = second["config"]["update"]["slurm"]
    assert (told["job_id"], told["restart_count"]) == (user.job, "1")
    row = user.run(*runner("task=status", "run_dir=run")).splitlines()[-1].split()
    assert row[:3] + row[-2:] == ["run", "finished", "6/6", "1", user.job]
    assert [row["step"] for row in history(user.run_dir)] == [1, 2, 3, 4, 5, 6]


@scenario
def the_time_limits_warning_requeues(user):
    order(user.folder, "await a signal")
    user.submit("launcher.time_min=60")
    caught(user.folder)
    user.run("scontrol", "update", f"JobId={user.job}", "TimeLimit=5")
    until(lambda: "requeued after SIGUSR2" in user.state().log.read_text(), "the warning")
    user.run("scontrol", "update", f"JobId={user.job}", "TimeLimit=60")
    user.assert_unbroken("one", restarts=1)
    user.assert_resumed_from_a_save()


@scenario
def a_killed_job_fails_and_resumes_exactly_when_requeued(user):
    order(user.folder, "die")
    user.submit("parallel.tp=2", "checkpoint.every=2", "checkpoint.background=false")
    state = user.end()
    assert (state.state, user.slurm_says()) == ("failed", "FAILED")
    assert state.cause.startswith("rank 1 died: Killed")
    user.run("scontrol", "requeue", user.job)
    user.assert_unbroken("tp2", restarts=1)


@scenario
def a_cancelled_job_saves_and_stays_cancelled(user):
    user.submit()
    caught(user.folder)
    assert "in use by job" in user.run(*runner(*trapped("run_dir=run")), status=2)
    user.run("scancel", user.job)
    order(user.folder, "await a signal")
    assert (user.end().state, user.slurm_says()) == ("cancelled", "CANCELLED")
    assert user.slurm_says("RestartCnt") == "0"
    assert last_checkpoint(user.run_dir).name == "iter_0000004"


@scenario
def an_error_on_rank_1_fails_the_job_and_idle_requeues_end(user):
    order(user.folder, "raise")
    said = user.submit(
        "parallel.tp=2", "launcher.wait=true", "launcher.max_idle_requeues=0", status=1
    )
    cause = "rank 1 failed: ValueError: the trap has sprung"
    assert (user.state().cause, user.slurm_says()) == (cause, "FAILED")
    assert f"error: run: failed, {cause}" in said
    user.run("scontrol", "requeue", user.job)
    assert "without a new checkpoint" in user.end().cause


@scenario
def a_job_that_loses_a_gpu_is_requeued(user):
    order(user.folder, "lose the GPU")
    user.submit("checkpoint.every=2", "checkpoint.background=false", "launcher.max_idle_requeues=0")
    user.assert_unbroken("one", restarts=1)
    assert "requeued after a failure: AcceleratorError" in user.state().log.read_text()


@scenario
def a_job_that_nccl_aborts_is_requeued(user):
    order(user.folder, "abort")
    user.submit("parallel.tp=2")
    user.assert_unbroken("tp2", restarts=1)
    assert "requeued after a failure: rank 1 died: Aborted" in user.state().log.read_text()


@scenario
def a_job_that_never_reaches_its_first_step_is_requeued_within_the_bound(user):
    never = "launcher.python=sh -c 'sleep 600'"
    user.submit(never, "launcher.startup_min=0.02", "launcher.max_idle_requeues=1")
    state = user.end()
    assert (state.state, state.restarts) == ("failed", 1)
    assert "no first step" in state.cause and "max_idle_requeues" in state.cause


@scenario
def ranks_start_through_a_wrapper_with_further_srun_options(user):
    """Like a container, the wrapper has its own working folder and path, and none of Slurm."""
    del user.env["TRAP"]
    (wrapper := user.folder / "in container").write_text(
        '#!/bin/sh\necho "wrapped: $1, $SLURM_JOB_NAME"; shift; cd /\n'
        f'PATH= PYTHONPATH= exec {sys.executable} "$@"\n'
    )
    wrapper.chmod(0o755)
    python = f"launcher.python={shlex.join([str(wrapper), '$(touch pwned)'])} "
    user.submit("parallel.tp=2", "launcher.tasks_per_node=1", python, "launcher.srun.label=true")
    user.assert_unbroken("tp2", restarts=0)
    assert "1: wrapped: $(touch pwned), run" in user.state().log.read_text()


@scenario
def a_hung_rank_ends_the_job_with_every_stack(user):
    order(user.folder, "hang")
    user.submit("parallel.tp=2", "launcher.stall_min=0.25", "launcher.max_idle_requeues=0")
    assert "it hung" in user.end().cause and user.slurm_says() == "FAILED"
    waiting, hung = ((user.run_dir / "logs" / f"rank_{rank}.log").read_text() for rank in (0, 1))
    assert "in hang_with_the_gil" in hung
    assert "in train_loop" in waiting and "in hang_with_the_gil" not in waiting


@scenario
def a_collective_that_times_out_shows_where_the_other_rank_is(user):
    order(user.folder, "hang")
    user.submit("parallel.tp=2", "parallel.timeout_s=30", "launcher.tasks_per_node=1")
    user.assert_unbroken("tp2", restarts=1)
    assert "127.0.0.2 failed, but stays in" in user.state().log.read_text()  # it needs both nodes
    assert "requeued after a failure: rank 0 failed" in user.state().log.read_text()
    assert "in hang_with_the_gil" in (user.run_dir / "logs" / "rank_1.log").read_text()


@scenario
def a_queued_job_is_unaffected_by_edits(user):
    del user.env["TRAP"], user.env["PYTHONPATH"]
    for package in ("runner", "hydra_plugins"):
        shutil.copytree(ROOT / package, user.folder / package)
    shutil.copy(TRAP, user.folder / "helper.py")
    (user.folder / "mine.py").write_text("from helper import Trap")
    (preset := user.folder / "runner/conf/exp/mine.yaml").write_text(
        "# @package _global_\nseed: 1234"
    )
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    user.run(*git, "init")
    user.run(*git, "commit", "--allow-empty", "--message=first")
    user.submit("+exp=mine", "optim.name=mine.py:Trap", "launcher.sbatch.hold=true")
    assert (user.state().state, user.state().cause) == ("queued", "JobHeldUser")

    preset.write_text("# @package _global_\nseed: 1")
    for name in ("mine.py", "helper.py", "runner/__init__.py", "runner/models/gpt.py"):
        (user.folder / name).write_text("raise SystemExit('edited')")
    user.run("scontrol", "release", user.job)
    user.assert_unbroken("one", restarts=0)
    versions = json.loads(next(user.run_dir.glob("slurm/code-*/versions.json")).read_text())
    assert versions["git"]["working folder"] == user.run("git", "rev-parse", "HEAD").strip()
    assert versions["packages"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]


@scenario
def a_refusal_is_quoted_and_the_fixed_command_submits_the_rest(user):
    sweep = ("parallel.dp=1,3", "launcher.sbatch.hold=true")
    said = user.submit(*sweep, "launcher.tasks_per_node=1", flags=["-m"], status=2)
    assert said.count("sbatch: error: Batch job submission failed") == 1
    submitted, left = said.partition("Submitted:")[2].split("Not submitted:")
    assert "parallel.dp-1" in submitted and "parallel.dp-3" in left and "dp-1" not in left
    said = user.submit(*sweep, flags=["-m"])
    assert "parallel.dp-1 is already queued" in said and "dp-3 is already" not in said
    states = job_states(points_of(user.run_dir))
    user.run("scancel", *(state.slurm_id for state in states.values()))
    assert [state.state for state in job_states(states).values()] == ["cancelled"] * 2


@scenario
def text_is_tokenized_by_a_cpu_job_under_a_sites_preset(user):
    del user.env["TRAP"]
    (user.folder / "text.txt").write_text(TRAP.read_text() * 20)
    site = ("launcher=my_site", "launcher.sbatch.mail-type=NONE", "launcher.gpus_per_node=0")
    data = ("data.path=text.txt", "data.cache_dir=cache", "launcher.prepare_cpus=2")
    data += ("launcher.prepare_sbatch.mem=1G", "optim.lr=0.02")
    flags = ["--config-dir", ROOT / "slurm" / "conf"]
    said = user.submit(*site, *data, "launcher.sbatch.hold=true", flags=flags)
    first = said.partition("  tokenizes")[0].split()[-1]
    assert not list(user.folder.glob("cache/**/*.bin"))
    assert user.slurm_says("NumTasks,NumCPUs,MinMemory", first).split() == ["1", "2", "1G"]
    user.run("scontrol", "release", first, user.job)
    assert user.end().state == "finished"
    assert "tokenizing data.path" in (user.run_dir / "slurm" / f"{first}.log").read_text()
    assert "tokenizing" not in user.state().log.read_text()

    score = ("task=eval", "run_dir=run", "eval.out=score.json", "data.cache_dir=cache")
    user.run(*runner(*score, "launcher=slurm", "launcher.wait=true"))
    loss = json.loads((user.folder / "score.json").read_text())["loss"]
    (user.folder / "score.json").unlink()
    user.run(*runner(*score))  # the same evaluation, without Slurm
    local = json.loads((user.folder / "score.json").read_text())["loss"]
    assert loss == pytest.approx(local, rel=1e-5)
    assert loss < math.log(257) - 0.5  # an untrained model is close to uniform over the bytes
    assert user.state().config["task"] == "train"


@scenario
def bad_data_and_a_bad_set_up_line_are_named_as_causes(user):
    (user.folder / "bad.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    data = ("data.path=bad.jsonl", "data.cache_dir=cache")
    said = user.submit(*data, "launcher.wait=true", status=1)
    assert "tokenizing failed" in said and "bad.jsonl" in user.state().cause
    said = user.submit("launcher.setup=[no_such_program]", "launcher.wait=true", status=1)
    assert "no_such_program: command not found" in said


@scenario
def tokenizing_is_requeued_at_its_time_limit_and_its_end_is_named(user):
    del user.env["TRAP"]
    (user.folder / "text.txt").write_text(TRAP.read_text() * 20)
    # At its first start the tokenizing rank gets the warning, which waits until it has started.
    (wrapper := user.folder / "wrapper.py").write_text(
        "import os, signal, sys\n"
        "if 'tokenize' in sys.argv and 'SLURM_RESTART_COUNT' not in os.environ:\n"
        "    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])\n"
        "    signal.raise_signal(signal.SIGUSR2)\n"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])\n"
    )
    command = ("data.path=text.txt", "data.cache_dir=cache")
    command += (f"launcher.python={sys.executable} {wrapper}",)

    def submit(*more):
        return user.submit(*command, *more).partition("  tokenizes")[0].split()[-1]

    user.run("scancel", submit("launcher.prepare_sbatch.hold=true"))
    assert user.end().cause.startswith("tokenizing was cancelled")
    first = submit()
    assert user.end().state == "finished"
    assert user.slurm_says("State,RestartCnt", first).split() == ["COMPLETED", "1"]


@scenario
def keys_win_over_sbatchs_variables_and_its_warnings_show(user):
    variables = "PARTITION=scavenge TIMELIMIT=7 EXCLUSIVE=exclusive ARRAY_INX=0-3 WAIT=1 JOB_NAME=x"
    user.env |= dict(f"SBATCH_{item}".split("=") for item in variables.split())
    user.shim("sbatch", 'echo "sbatch: your quota is nearly used" >&2; exec $real "$@"')
    keys = ("partition=main", "time_min=9", "sbatch.exclusive=false", "sbatch.hold=true")
    said = user.submit(*(f"launcher.{key}" for key in keys))
    assert "warning: sbatch: your quota" in said and "SBATCH_WAIT is ignored" in said
    shown = user.slurm_says("Partition,TimeLimit,OverSubscribe,ArrayTaskID,Name")
    assert shown.split() == ["main", "9:00", "OK", "N/A", "x"]
    user.run("scancel", user.job)


@scenario
def a_job_on_another_cluster_is_looked_up_there(user):
    """Several clusters need an accounting database, so shims present this one as `far`."""
    local = 'for a; do [[ $a == --clusters=* ]] && far=1 || kept+=("$a"); done\n'
    user.shim("sbatch", local + 'sed -i /--clusters/d "${!#}"; echo "$($real "${kept[@]}");far"')
    user.shim("squeue", local + '[[ -z $far ]] || { echo CLUSTER: far; $real "${kept[@]}"; }')
    command = ("launcher.sbatch.clusters='near,far'", "launcher.sbatch.hold=true")
    user.submit(*command)
    assert "is already queued" in user.submit(*command)
    assert len(user.calls("sbatch")) == 1 and "--clusters=far" in user.calls("squeue")[-1]

    # The controller has forgotten the job, and accounting has missed its end.
    job = json.loads((user.run_dir / "jobs/train.order.json").read_text())["slurm_id"]
    user.run("scancel", job)
    user.shim("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    user.shim("sacct", f"echo '{job}|TIMEOUT|None|{user.folder}'")
    assert "time limit" in user.status()
    user.shim("sacct", f"echo '{job}|RUNNING|None|{user.folder}'")
    assert "1 cancelled" in user.status()
    shutil.rmtree(user.run_dir)  # without the shims there is no such cluster


@scenario
def a_suspended_job_has_not_hung_and_waiting_spares_the_controller(user):
    user.submit("launcher.stall_min=0.3", "launcher.max_idle_requeues=0")
    caught(user.folder)
    user.run("scontrol", "suspend", user.job)
    user.shim("squeue", 'exec $real "$@"')
    with ThreadPoolExecutor() as pool:
        started, waiting = time.monotonic(), pool.submit(user.submit, "launcher.wait=true")
        time.sleep(25)
        assert user.state().cause == "Slurm has suspended it"
        user.run("scontrol", "resume", user.job)
        time.sleep(3)
        order(user.folder)
        waiting.result()
    assert len(user.calls("squeue")) <= 10 + (time.monotonic() - started) / 30
    user.assert_unbroken("one", restarts=0)


@scenario
def a_job_whose_id_cannot_be_recorded_is_cancelled(user):
    full = 'id=$($real "$@"); ln -s /dev/full run/slurm/$id.sh; echo $id | tee id'
    user.shim("sbatch", full)
    said = user.submit("launcher.sbatch.hold=true", status=1)
    assert "No space left" in said and "Nothing was submitted" in said and "Traceback" not in said
    assert user.slurm_says(job=(user.folder / "id").read_text().strip()) == "CANCELLED"


@scenario
def a_site_with_aliases_for_nodes_and_small_arrays(user):
    del user.env["TRAP"]
    site = {"NODE_NAMES": "alias-a alias-b", "EXTRA_CONF": "MaxArraySize=2"}
    with private_cluster(**site) as variables:
        user.env |= variables
        user.submit("parallel.tp=2", "launcher.tasks_per_node=1", "launcher.wait=true")
        assert user.run("squeue", "-h", "-t", "all", "-o", "%N").strip() == "alias-a,alias-b"
        user.assert_unbroken("tp2", 0, user.run_dir)
        user.submit("seed=1,2,3", "run_dir=sweep", "launcher.sbatch.hold=true", flags=["-m"])
        assert sorted(user.run("squeue", "-h", "-r", "-o", "%i").split()) == ["2_0", "2_1", "3"]


@scenario
def the_plain_sbatch_example_survives_the_warning(user):
    arguments = trapped("parallel.pp=1", "optim.lr=1e-3")
    example = ("--ntasks-per-node=1", ROOT / "slurm" / "train.sbatch")
    job = user.run("sbatch", "--parsable", *example, *arguments).strip()
    caught(user.folder)
    user.run("scancel", "--signal=USR2", job)
    order(user.folder)
    until(lambda: user.slurm_says(job=job) in ("COMPLETED", "FAILED"), "the job's end")
    assert user.slurm_says("State,RestartCnt", job).split() == ["COMPLETED", "1"]
    user.assert_unbroken("tp2", 1, user.folder / "outputs" / f"job_{job}")
    assert not list(user.folder.glob(".lockstep-*"))


@scenario
def a_lone_task_in_an_allocation_starts_its_own_ranks(user):
    command = runner(*tiny("run_dir=run", "parallel.tp=2", "parallel.pp=2"))
    user.run("salloc", "--ntasks=4", "srun", "--ntasks=1", "--nodes=1", *command)
    assert len(list(user.run_dir.glob("logs/rank_*.log"))) == 4


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_cluster(played, name):
    played[name].result()


@pytest.mark.timeout(600)
def test_a_job_that_loses_a_node_is_requeued(played, tmp_path_factory):
    wait(played.values())  # their jobs would lose the node too
    user = User(tmp_path_factory.mktemp("user"), tmp_path_factory.getbasetemp() / "unbroken0")
    user.submit("parallel.tp=2", "launcher.tasks_per_node=1")
    caught(user.folder)
    node = ("scontrol", "update", "NodeName=127.0.0.2")
    user.run(*node, "State=DOWN", "Reason=test")
    order(user.folder)
    finish([*node, "State=RESUME"], user.folder, user.env)  # refused if it is already back
    user.assert_unbroken("tp2", restarts=1)


def test_states_outlast_the_schedulers_memory(played, tmp_path_factory, monkeypatch):
    wait(played.values())
    folders = [path.parent for path in tmp_path_factory.getbasetemp().glob("user[0-9]*/**/jobs")]
    known = {folder: state.state for folder, state in job_states(folders).items()}
    if not known:
        pytest.skip("it looks at the scenarios' jobs")
    monkeypatch.setenv("PATH", "")
    assert {folder: state.state for folder, state in job_states(folders).items()} == known
