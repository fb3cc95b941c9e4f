"""A rank of a submitted job, before it runs its task."""

import subprocess
import sys

from tests.support import ROOT

SIGNAL_DURING_IMPORTS = """
import os, signal, sys

def warn_once(event, arguments):
    if event == "import" and arguments[0] == "pydantic":
        os.kill(os.getpid(), signal.SIGUSR2)
        print("survived", flush=True)
        os._exit(0)

sys.addaudithook(warn_once)
sys.argv = ["snapshot", "train", "run"]
from runner.cli.slurm_rank import main
main()
"""


def test_the_time_limits_warning_does_not_kill_a_rank_that_is_still_importing():
    command = [sys.executable, "-c", SIGNAL_DURING_IMPORTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr
