import base64
import hashlib
import json
import re
from html.parser import HTMLParser

import pytest

from runner.__main__ import main
from tests.tracking.folders import write_point


class Page(HTMLParser):
    """A report's elements in order, each as its tag, its attributes and the text that follows."""

    def __init__(self, run_dir):
        super().__init__()
        self.elements = [["", {}, ""]]
        assert main(["task=report", f"run_dir={run_dir}"]) == 0
        self.feed((run_dir / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, dict(attributes), ""])

    def handle_data(self, text):
        self.elements[-1][2] += text

    def find(self, tag, kind=""):
        return [
            (a, text) for t, a, text in self.elements if t == tag and kind in a.get("class", "")
        ]

    def texts(self, tag, kind=""):
        return [text.strip() for _, text in self.find(tag, kind)]


def test_ranking_and_differences(tmp_path):
    for name, rate, last in [("a", 0.1, None), ("b", 0.2, 3), ("c", 0.3, 2)]:
        write_point(tmp_path / name, {"optim.lr": rate}, [5, 4, last])
    page = Page(tmp_path)
    assert page.texts("td", "measure") == ["2.0000", "3.0000", "nan"]
    assert page.texts("td", "text")[3:] == ["c", "0.3", "b", "0.2", "a", "0.1"]
    assert "optim.lr" not in page.texts("dt") and "optim.eps" in page.texts("dt")


@pytest.mark.parametrize("losses", [[5, 4, None, 2], [100, 10, None, 0.5]])
def test_curves_lie_where_the_axes_say(tmp_path, losses):
    write_point(tmp_path, {}, losses)
    page = Page(tmp_path)
    end, low, high, log = json.loads(page.find("div", "plot")[0][0]["data-axes"])
    path = page.find("path", "line")[0][0]["d"]
    places = [(int(x) / 1e4, 1 - int(y) / 1e4) for x, y in re.findall(r"(\d+),(\d+)", path)]
    assert [x * end for x, _ in places] == [1, 2, 4] and path.count("M") == 2
    values = [low * (high / low) ** y if log else low + (high - low) * y for _, y in places]
    assert values == pytest.approx([loss for loss in losses if loss], rel=1e-3)
    assert log == (losses[0] == 100)


def test_batch_sizes_are_compared_by_tokens(tmp_path):
    for size in (8, 16):
        write_point(tmp_path / str(size), {"train.global_batch": size}, [3, 2, 1])
    assert set(Page(tmp_path).texts("div", "unit")) == {"tokens"}


def test_text_stays_text_and_nothing_is_fetched(tmp_path):
    name = "</script><img src=x onerror='alert(1)'>\"{{ 1 + 1 }}&amp;"
    sweep = tmp_path
    write_point(sweep / "<i>é", {"wandb.name": name}, [3], "failed", name)
    write_point(sweep / "plain", {"wandb.name": "plain"}, [3, 2, 1])
    with (sweep / "<i>é" / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 2, name: 1}), file=file)
    page = Page(sweep)
    assert name in page.texts("td") and name in page.texts("figcaption")
    assert name in json.loads(page.find("body")[0][0]["data-names"])
    attributes = [item for _, found, _ in page.elements for item in found.items()]
    assert [a for a in attributes if re.match("src|href|on", a[0])] == [("href", "data:,")]
    assert not re.search(r"url\(|@import", page.texts("style")[0])
    ((_, script),) = page.find("script")
    digest = base64.b64encode(hashlib.sha256(script.strip().encode() + b"\n").digest()).decode()
    assert any(f"script-src 'sha256-{digest}'" in value for _, value in attributes if value)


def test_a_folder_that_cannot_take_it_leaves_it_here(tmp_path, monkeypatch):
    write_point(tmp_path / "run", {}, [1])
    (tmp_path / "run" / "report.html").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main(["task=report", "run_dir=run"]) == 0
    assert "1.0000" in (tmp_path / "run.report.html").read_text(encoding="utf-8")
