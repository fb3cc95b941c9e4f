"""A config key, a task and a model family each take one file, in a copy of the source."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, metrics, tiny, train

SHARED = "data.seed=5", "launcher.threads=1"  # the number of threads changes the rounding
SECTION = "class DataConfig(Section):\n"
KEY = """\
    stride: Count = key(1, "Tokens between samples", Needs("a seed", lambda c: c.data.seed))
"""
TASK = '''"""`task=show`: a run's width and stride."""
from runner.config.task import Purpose
from runner.tasks import Task

def main(request):
    print(request.config.model.hidden, request.config.data.stride)

TASK = Task(main, purpose=Purpose.CONVERT)
'''
FAMILY = """
from runner.config.family import Family
from runner.models.families.llama import DEFAULTS, llama

def problems(config):
    if config.model.layers > 8:
        yield "model=mine has at most 8 layers"

FAMILY = Family(llama, DEFAULTS | {"activation": "relu"}, problems, rotary=True)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The extended source, and a run of the new family with the new key."""
    root = tmp_path_factory.mktemp("project")
    for package in ("runner", "hydra_plugins"):
        shutil.copytree(ROOT / package, root / package)
    (root / "runner/models/families/mine.py").write_text(FAMILY)
    (root / "runner/tasks/show.py").write_text(TASK)
    section = root / "runner/config/data.py"
    section.write_text(section.read_text().replace(SECTION, SECTION + KEY))
    command(root, *tiny("model=mine", "run_dir=run", "data.stride=3", *SHARED))
    return root


def command(root, *arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "runner", *arguments], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def test_help_lists_all_three(project):
    text = command(project, "--help")
    assert "llama, mine, mistral" in text
    assert "show      a run's width and stride." in text
    assert "data.stride=1\n      Tokens between samples" in text


def test_the_family_trains_as_its_keys_do_when_typed(project, tmp_path):
    expected = train(tmp_path, "model=llama", "model.activation=relu", *SHARED)
    assert metrics(project / "run") == expected


def test_the_task_gets_the_stored_value_of_the_key(project):
    assert command(project, "task=show", "run_dir=run") == "32 3\n"


def test_the_key_and_the_family_have_their_own_rules(project):
    assert "data.stride has no effect: it needs a seed" in command(
        project, "data.stride=2", status=2
    )
    refusal = command(project, "model=mine", "model.layers=9", "data.stride=0", status=2)
    assert "at most 8 layers" in refusal and "data.stride=0: it should be greater" in refusal
