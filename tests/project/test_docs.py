"""What the manual points to exists: pages, headings, files, benchmarks and messages."""

import ast
import re

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.fast

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = r"\.ci|benchmarks|conf|docs|examples|hydra_plugins|runner|tests"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_their_anchors_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_repository_paths_and_benchmarks_exist(page):
    text = page.read_text()
    paths = re.findall(rf"(?<=[`\s=])(?:{FOLDERS})/[\w./-]*[\w/]", text)
    modules = re.findall(r"\bbenchmarks\.([a-z_]+)", text)
    missing = [path for path in paths if not (ROOT / path).exists()]
    benchmarks = {path.stem for path in (ROOT / "benchmarks").iterdir()}
    assert missing + [name for name in modules if name not in benchmarks] == []


def test_the_design_names_only_modules_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs/design.md").read_text())
    bases = ROOT, ROOT / "runner", ROOT / "tests/extension"
    assert paths and [p for p in paths if not any((base / p).exists() for base in bases)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_source_names_only_pages_that_exist():
    sources = [*ROOT.glob("runner/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_troubleshooting_quotes_messages_that_the_source_has():
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("## Surprises")[0]
    quoted = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|([^|]+)\|", tables, re.M)))
    strings = "\n".join(
        node.value
        for path in ROOT.glob("runner/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert quoted and [message for message in quoted if message not in strings] == []
