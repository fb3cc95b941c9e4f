"""The rules of the test suite itself."""

import ast
import re

from tests.support import ROOT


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
