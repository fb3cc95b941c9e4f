"""Every shipped experiment: the small ones train, and the large ones validate and build."""

import math

import pytest
import yaml

from runner.__main__ import main
from runner.assembly import get_model
from runner.cli.validation import validate
from runner.config import keys
from runner.distributed.mesh import Mesh
from tests.support import ROOT, metrics, refusal

# The published parameter counts; GPT-3's follow from its paper's sizes.
LARGE = {"gpt2_124m": 124.4e6, "gpt3_1_3b": 1.316e9, "gpt3_175b": 174.6e9, "llama_8b": 8.03e9}
ELSEWHERE = {"finetune", "chat_lora", *LARGE}  # the first two need a download
SMALL = sorted({path.stem for path in (ROOT / "conf/exp").glob("*.yaml")} - ELSEWHERE)


@pytest.mark.parametrize("name", SMALL)
def test_a_small_experiment_learns(name, tmp_path, capfd):
    short = ["train.steps=3", "schedule.warmup_steps=0", "eval.batches=1", "data.seq_len=16"]
    text = [f"data.path={ROOT}/runner/config/schema.py"] if "shakespeare" in name else []
    assert main([f"+exp={name}", f"run_dir={tmp_path}", *short, *text]) == 0
    rows = metrics(tmp_path)
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert "no effect" not in capfd.readouterr().err
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["steps"] == 3


@pytest.mark.parametrize("name", LARGE)
def test_a_large_experiment_validates_and_builds_without_memory(name, capfd):
    assert main([f"+exp={name}", "data.builtin_text=true", "--cfg", "job", "--resolve"]) == 0
    config = validate(yaml.safe_load(capfd.readouterr().out), []).config
    config = keys.replace(config, {"model.max_positions": config.data.seq_len})
    layout, shapes = config.parallel, {}
    for rank in range(0, layout.world_size, layout.tp * layout.dp):
        model = get_model(config, Mesh(layout, rank, "meta"), wrap_with_ddp=False)
        assert all(shard.value.is_meta for shard in model.shards)
        shapes |= {shard.name: shard.placement.shape for shard in model.shards}
    assert sum(map(math.prod, shapes.values())) == pytest.approx(LARGE[name], rel=1e-3)


@pytest.mark.parametrize("name", [*sorted(ELSEWHERE), "shakespeare_char", "shakespeare_fast"])
def test_an_experiment_for_the_users_data_is_refused_without_it(name, tmp_path, capfd):
    command = f"+exp={name}", "model.pretrained=null", f"run_dir={tmp_path}/run"
    assert "data.path is missing" in refusal(capfd, *command)
