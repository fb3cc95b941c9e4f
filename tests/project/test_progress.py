import sys

import pytest

from runner import progress
from runner.tracking.logs import set_up_console

pytestmark = pytest.mark.fast


def test_quick_work_is_silent_and_slow_work_shows_counts_or_bytes(capfd, monkeypatch):
    set_up_console(prints=True)
    with progress.showing_progress("checking", 3) as advance:
        advance(3)
    assert capfd.readouterr().out == ""
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    for in_bytes, expected in {False: "2000/4000", True: "2.0 kB/4.0 kB"}.items():
        with progress.showing_progress("checking", 4000, in_bytes=in_bytes) as advance:
            advance(2000)
        assert capfd.readouterr().out.startswith(f"checking {expected}  0:00:")


def test_a_terminal_gets_a_bar_in_place_of_lines(capfd, monkeypatch):
    set_up_console(prints=True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    display = progress.ProgressDisplay("step", 2, always=True)
    display.advance(2, "[loss] 1.5")
    display.close()
    lines = [line for line in capfd.readouterr().out.splitlines() if "step" in line]
    assert lines and all("━" in line and "step 2/2  [loss] 1.5" in line for line in lines)
