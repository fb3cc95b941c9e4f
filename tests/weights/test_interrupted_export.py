"""An export that is ended or runs out of space leaves nothing in the way of the next one."""

import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest

from runner.__main__ import main
from runner.errors import InputError
from runner.weights.export_folder import staging
from tests.support import refusal, train


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("run"), "train.steps=1", "model.layers=1")
    return ["task=export", f"checkpoint.load={run}", "device=cpu"]


def contents(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def terminate_at_rename(arguments, target):
    """Run a command, and send it SIGTERM just before it renames a file to `target`."""
    rename = Path.rename

    def renaming(path, to):
        if Path(to).match(target):
            os.kill(os.getpid(), signal.SIGTERM)
        return rename(path, to)

    Path.rename = renaming
    main(arguments)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("hf", ".unfinished/model.safetensors"),
        ("hf", "out/config.json"),
        ("release", ".unfinished/release"),
        ("release", "out/latest_*"),
    ],
)
def test_an_export_ended_by_sigterm_starts_over(command, kind, target, tmp_path):
    command = [*command, f"export.format={kind}"]
    arguments = [*command, f"export.out={tmp_path}/out"]
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=terminate_at_rename, args=(arguments, target))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGTERM and contents(tmp_path / "out")
    assert main(arguments) == main([*command, f"export.out={tmp_path}/clean"]) == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.parametrize("kind", ["hf", "safetensors", "release"])
def test_a_full_disk_is_one_message_and_leaves_nothing(command, kind, tmp_path, capfd):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        status = main([*command, f"export.format={kind}", f"export.out={tmp_path}/out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capfd.readouterr().err
    assert status == 1 and "writing export.out=" in message and "Traceback" not in message
    assert not contents(tmp_path)


def test_a_running_export_and_a_users_files_are_left_alone(command, tmp_path, capfd):
    with staging(tmp_path, last="config.json"):
        (tmp_path / ".unfinished/notes.txt").write_text("mine")
        assert "another export" in refusal(capfd, *command, f"export.out={tmp_path}")
    (tmp_path / ".unfinished").mkdir()
    assert "not empty" in refusal(capfd, *command, f"export.out={tmp_path}")
    with pytest.raises(InputError, match="not empty"), staging(tmp_path, last="config.json"):
        pass
    assert (tmp_path / "notes.txt").read_text() == "mine"
