import base64
import hashlib
import json
import random
import re
from html.parser import HTMLParser

import pytest

from runner.__main__ import main
from tests.support.run_folders import write_point, write_rows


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


def test_the_final_loss_is_plotted_against_each_swept_number(tmp_path):
    finals = {(1e-3, 1): 3.0, (1e-3, 2): 3.2, (1e-2, 1): 2.0, (1e-2, 2): 2.4, (0.1, 1): None}
    for (lr, seed), loss in finals.items():
        write_point(tmp_path / f"{lr}_{seed}", {"optim.lr": lr, "seed": seed}, [5, 4, loss])
    write_point(tmp_path / "unfinished", {"optim.lr": 1.0, "seed": 1}, [1], "stopped")
    page = Page(tmp_path)
    assert page.texts("div", "x-name") == ["optim.lr, log scale"]
    dots = [dot for dot, _ in page.find("i", "dot")]
    assert [(dot["title"], dot["class"].split()[2:]) for dot in dots] == [
        ("optim.lr=0.001: 3.1000", []),
        ("optim.lr=0.01: 2.2000", ["winner"]),
        ("optim.lr=0.1: nan", ["off"]),
    ]
    (x1, y1), (x2, y2), (x3, y3) = (map(float, re.findall(r"[\d.]+", d["style"])) for d in dots)
    assert x2 - x1 == pytest.approx(x3 - x2, abs=0.02) and y2 < y1 < y3 == 100


def test_a_ladder_is_fitted_through_the_best_point_of_each_budget(tmp_path):
    for width in (8, 16, 32, 128):
        for lr, penalty in ((0.1, 1.0), (0.2, 1 + 1 / width)):
            flops, swept = 1e9 * width**4, {"model.hidden": width, "optim.lr": lr}
            losses = [9, 9, penalty * 20 * flops**-0.05]
            write_point(tmp_path / f"{width}_{lr}", swept, losses, flops=flops, parameters=1234)
    page = Page(tmp_path)
    text = "".join(text for *_, text in page.elements)
    assert "loss = 20 × C^-0.0500, within 0.0% of the best at 4 budgets" in text
    assert {"1,234", "4.10e+12"} <= set(page.texts("td"))


@pytest.mark.parametrize("spike", [9.0, None])
def test_a_spike_shows_in_a_sweep_of_long_runs(tmp_path, monkeypatch, spike):
    monkeypatch.setattr("runner.tracking.reports.page.BYTES_READ", 100_000)
    chance = random.Random(0)
    for point in range(5):
        write_point(tmp_path / str(point), {"optim.lr": 0.1 * (point + 1)}, [])
        losses = [2 + point + chance.random() / 10 for _ in range(8000)]
        losses[4321] = losses[4321] if point else spike
        rows = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses, 1)]
        write_rows(tmp_path / str(point), rows)
    page = Page(tmp_path)
    end, low, high, _ = json.loads(page.find("div", "plot")[0][0]["data-axes"])
    ((stroke, _),) = page.find("path", "spikes")
    x, _, _, top = (int(number) / 1e4 for number in re.findall(r"-?\d+", stroke["d"]))
    assert x * end == pytest.approx(4322, abs=50)
    assert top <= 0 or low + (high - low) * (1 - top) == pytest.approx(spike, rel=1e-3)


def test_many_layers_take_one_chart_and_crowd_out_nothing(tmp_path):
    layers = ["head", "embedding", *(f"blocks.{n}" for n in range(30))]
    row = {f"layers/{layer}/{kind}": 1.0 for layer in layers for kind in ("grad_norm", "rms")}
    row |= {"eval/piqa/accuracy": 0.625, "train/checksum": 7, "flops": 1e9, "z/mine": 1}
    write_point(tmp_path, {}, [])
    write_rows(tmp_path, [{"step": 1, **row}])
    page = Page(tmp_path)
    assert page.texts("figcaption") == ["eval/piqa/accuracy", "z/mine", "grad_norm", "rms"]
    drawn = [line["data-name"] for line, _ in page.find("g", "layer")][:32]
    assert drawn[::-1] == [*layers[1:], "head"] and "0.6250" in page.texts("td")
