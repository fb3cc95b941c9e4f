"""Modules that the source names in strings, where the import linter can't see them."""

import ast
import re
import tomllib

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.fast

CONTRACT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
# The package's own __init__.py is above every folder.
ROWS = ["__init__", *CONTRACT["contracts"][0]["layers"]]
HEIGHTS = {name: -number for number, row in enumerate(ROWS) for name in re.findall(r"\w+", row)}


def problems(folder, source):
    """What is wrong with each `runner.…` in the strings of `source`, a file of that folder."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)):
            continue
        text = node.value if isinstance(node.value, str) else node.value.decode(errors="ignore")
        for name in re.findall(r"(?<![\w./-])runner\.(?!py\b)(\w+(?:\.\w+)*)", text):
            parts = name.split(".")
            is_prose = node in docstrings or (parts[0] == "api" and " " in text)
            if not exists(parts):
                yield f"runner.{name} doesn't exist"
            elif not is_prose and parts[0] != folder and HEIGHTS[parts[0]] >= HEIGHTS[folder]:
                yield f"runner.{name} is not below {folder}"


def exists(parts):
    """A package, a module, or a name in a module."""
    path = ROOT.joinpath("runner", *parts)
    if (path / "__init__.py").is_file() or path.with_suffix(".py").is_file():
        return True
    module = path.parent.with_suffix(".py")
    return module.is_file() and re.search(rf"\b{parts[-1]}\b", module.read_text())


def test_no_string_names_a_missing_or_a_higher_module():
    package = ROOT / "runner"
    files = {*package.rglob("*.py"), *(package / "models").rglob("*.py")}
    found = [
        f"{path.relative_to(ROOT)}: {problem}"
        for path in sorted(files)
        if re.search(r"(?m)^(?!\s*from ).*runner\.", text := path.read_text())
        for problem in problems(path.relative_to(package).parts[0].removesuffix(".py"), text)
    ]
    assert not found


@pytest.mark.parametrize(
    "source, expected",
    [
        ('PRELOAD = ["runner.job.train"]', ["runner.job.train is not below launch"]),
        ('MAIN = b"from runner.cli.help import main"', ["runner.cli.help is not below launch"]),
        ('"""See runner.config.gone."""', ["runner.config.gone doesn't exist"]),
        ('PRELOAD = ["runner.config.keys", "runner.launch.local"]', []),
    ],
)
def test_such_strings_are_found(source, expected):
    assert list(problems("launch", source)) == expected
