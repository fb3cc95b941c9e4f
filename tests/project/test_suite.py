"""The rules of the test suite itself."""

import ast
import re
import subprocess
import sys

import pytest

from runner import api
from runner.__main__ import main
from tests.support import ROOT, on_ranks, tiny_config

pytestmark = pytest.mark.fast


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module_or_a_conftest():
    files = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "benchmarks").rglob("*.py")]
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in imported_names(path)
        if re.search(r"(^|\.)(test_\w+|conftest)(\.|$)", name)
    ]
    assert not found, "Move what tests share to tests/support/, and fixtures to a conftest.py."


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda: main(["--help"]), id="main"),
        pytest.param(lambda: api.run(["task=plan"]), id="api.run"),
        pytest.param(lambda: on_ranks(print, tiny_config("parallel.dp=2")), id="ranks"),
        pytest.param(lambda: subprocess.run([sys.executable, "-V"]), id="another Python"),
    ],
)
def test_a_fast_test_fails_if_it_runs_a_command_or_starts_ranks(work):
    with pytest.raises(pytest.fail.Exception, match="marked `fast`"):
        work()
