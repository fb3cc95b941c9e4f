"""The commands of docs/tutorial.md, in order and as they stand there, but shorter."""

import re
import shlex
from pathlib import Path

from runner.__main__ import main
from tests.support import ROOT, metrics

PAGE = (ROOT / "docs/tutorial.md").read_text()
SHORTER = ("train.steps=2", "data.seq_len=16", "schedule.warmup_steps=1", "eval.batches=1")


def test_the_tutorial(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(PAGE * 10)
    lines = re.findall(r"^python -m runner (.+)", PAGE.replace("\\\n", " "), re.M)
    train, resume, verify, sweep, status, report, tune, generate, export = map(shlex.split, lines)

    assert main([*train, *SHORTER, "train.stop_at=1"]) == 0
    assert main(resume) == 0
    assert [row["step"] for row in metrics(Path("outputs/book"))] == [1, 2]
    assert main([*verify, *SHORTER, "verify.steps=1"]) == 0
    assert "This layout matches one process." in capfd.readouterr().out

    assert main([*sweep, *SHORTER]) == main(status) == main(report) == 0
    assert "3 finished" in capfd.readouterr().out
    assert Path("outputs/sweep/report.html").exists()

    # The first run's export stands in for the hub's model.
    assert main(["task=export", "checkpoint.load=outputs/book", "export.out=published"]) == 0
    assert main([*tune, *SHORTER, "model.pretrained=published"]) == 0
    assert main(generate) == main(export) == 0
    assert "Once upon" in capfd.readouterr().out

    (script,) = re.findall(r"```python\n(.+?)```", PAGE, re.S)
    exec(script, names := {})
    assert names["model"].config.vocab_size == len(names["tokenizer"]) == 257
