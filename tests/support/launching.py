"""What the launchers' tests share: the command in a process of its own, and the trap's controls."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import ROOT, USER_CODE, tiny

TRAP = USER_CODE / "trap.py"
PATIENCE_S = 240


def trapped(*overrides):
    """A tiny run with dropout, whose optimizer is the trap."""
    base = (f"optim.name={TRAP}:Trap", "launcher.threads=1", "model.dropout=0.1")
    return tiny(*base, *overrides)


def environment(folder, **more):
    paths = {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return os.environ | paths | {"TRAP": str(folder)} | more


def runner(*arguments):
    return [sys.executable, "-m", "runner", *map(str, arguments)]


def finish(command, folder, env):
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=PATIENCE_S
    )


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def caught(folder):
    """Wait for a rank to be in the trap, and give its process id."""
    until((folder / "reached").exists, "the trap")
    return int((folder / "reached").read_text())


def order(folder, action="go on"):
    (folder / "draft").write_text(action)
    (folder / "draft").rename(folder / "do")
