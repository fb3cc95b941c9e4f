import io
import math
import random
from pathlib import Path

import pytest

from runner.tracking.metrics import row_at, rows_between
from runner.tracking.reports.chart import draw
from runner.tracking.reports.curves import CurveBin, read_curves, read_latest
from runner.tracking.reports.panels import Panel
from tests.support.run_folders import write_rows

pytestmark = pytest.mark.fast


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    def row(step):
        validation = {"valid/loss": 1 / step} if step % 7000 == 0 else {}
        return {"step": step, "train/loss": step / 2, "perf/step_s": step % 5, **validation}

    folder = tmp_path_factory.mktemp("long")
    write_rows(folder, map(row, range(1, 60_001)))
    return folder


@pytest.fixture
def bytes_read(monkeypatch):
    counts = []

    class Counting(io.BufferedReader):
        def readline(self, limit):
            counts.append(len(line := super().readline(limit)))
            return line

    monkeypatch.setattr(Path, "open", lambda path, _: Counting(io.FileIO(path)))
    return counts


def test_stretches_hold_each_whole_row_once(tmp_path):
    path, chance = tmp_path / "rows", random.Random(0)
    junk = [b"", b"[1]", b'{"step": null}', b'{"step": "3"}', b"\xff\0\0", b'{"step": 4, "tr']
    lines = [b'{"step": %d, "a": null}\n%s\n' % (s, chance.choice(junk)) for s in range(1, 99)]
    path.write_bytes(text := b"".join(lines) + b'{"step": 99}')
    with path.open("rb") as file:
        for _ in range(50):
            cuts = [0, *sorted(chance.sample(range(len(text)), 30)), len(text)]
            rows = [r for i in range(31) for r in rows_between(file, cuts[i], cuts[i + 1])]
            assert [row["step"] for row in rows] == list(range(1, 99))
        assert [row_at(file, step)["step"] for step in range(1, 99)] == list(range(1, 99))
        assert row_at(file, 99) is None


def test_the_latest_values_of_a_long_run_cost_little(long_run, bytes_read):
    assert read_latest(long_run, 7000) == {
        "step": 60_000,
        "train/loss": 30_000,
        "perf/step_s": 2,
        "valid/loss": 1 / 56_000,
    }
    assert 0 < sum(bytes_read) < 50_000


def test_sampled_curves_keep_every_rare_validation(long_run, bytes_read):
    curves = read_curves(long_run, "step", bins=50, budget=50_000)
    assert 0 < sum(bytes_read) < 300_000 and curves.share_read < 0.02
    assert [(k.x, k.mean) for k in curves.bins["valid/loss"]] == [
        (step, 1 / step) for step in range(7000, 60_000, 7000)
    ]
    losses = curves.bins["train/loss"]
    assert len(losses) == 50 and losses[-1].high == 30_000
    assert [bucket.mean for bucket in losses] == pytest.approx([bucket.x / 2 for bucket in losses])


def test_a_spike_survives_averaging(tmp_path):
    write_rows(tmp_path, ({"step": s, "loss": 9 if s == 617 else 1} for s in range(1, 1001)))
    bins = read_curves(tmp_path, "step", bins=10, budget=2**20).bins["loss"]
    assert sorted(each.high for each in bins) == [1] * 9 + [9]


def test_a_run_that_diverges_leaves_the_chart_but_starts_on_it():
    runs = {0: [5, 4, 3], 1: [5, 4, 2], 2: [9, 80, 1e6]}
    curves = {i: [CurveBin(x, v, v, v) for x, v in enumerate(run, 1)] for i, run in runs.items()}
    axis = draw(Panel("key", "", "loss"), curves, 3).y
    assert axis.low < 2 and 9 < axis.high < 20


@pytest.mark.parametrize("scale", ["loss", "log", "zero"])
def test_any_values_get_an_axis_with_distinct_ticks(scale):
    chance = random.Random(0)
    for _ in range(300):
        size = 10.0 ** chance.randint(-12, 12)
        pool = [0, size, -size, size * 1.001, size * chance.random(), 1e300, 1e-300, math.nan]
        values = [size, *chance.choices(pool, k=chance.randint(0, 3))]
        bins = [CurveBin(x, v, v, v) for x, v in enumerate(values, 1)]
        chart = draw(Panel("key", "", scale), {0: bins}, len(bins))
        labels = [label for _, label in chart.y.ticks()]
        assert 2 <= len(set(labels)) == len(labels) <= 10, values
        assert chart.y.low <= size <= chart.y.high
