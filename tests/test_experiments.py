"""Every shipped experiment: the small ones train, and the large ones validate and build."""

import pytest
import yaml

from runner.__main__ import main
from tests.support import ROOT, metrics

# Run by the tests of their own parts, as they need a download or a cluster's worth of devices.
ELSEWHERE = {"finetune", "gpt2_124m", "gpt3_1_3b", "gpt3_175b", "llama_8b"}
SMALL = sorted({path.stem for path in (ROOT / "conf/exp").glob("*.yaml")} - ELSEWHERE)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_experiment_learns(name, tmp_path, capfd):
    short = ["train.steps=3", "schedule.warmup_steps=0", "eval.batches=1", "data.seq_len=16"]
    text = [f"data.path={ROOT}/runner/config/schema.py"] if name == "shakespeare_char" else []
    assert main([f"+exp={name}", f"run_dir={tmp_path}", *short, *text]) == 0
    rows = metrics(tmp_path)
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert "no effect" not in capfd.readouterr().err
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["steps"] == 3
