"""DPO, distillation and GRPO on GPUs."""

import pytest

from tests.support import train
from tests.support.post_training import REWARD, write_pairs
from tests.support.runs import GPU_RUN, GPU_TOLERANCE

pytestmark = pytest.mark.gpu

LLAMA = *GPU_RUN, "model=llama", "model.kv_heads=2", "model.dropout=0"  # so rows are packed


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_a_run_in_bf16_under_fsdp_matches_the_cpu(machine, objective, tmp_path):
    keys = [*LLAMA, f"objective={objective}", "precision=bf16"]
    if objective == "dpo":
        keys += [f"data.path={write_pairs(tmp_path / 'pairs.jsonl')[0]}"]
    else:
        train(tmp_path / "teacher", "model.layers=1", "model.init_std=0.2", "train.steps=1")
        keys += [f"objective.teacher={tmp_path}/teacher"]
    expected = train(tmp_path / "cpu", *keys)
    found = machine.train(tmp_path / "gpu", *keys, "parallel.dp=2", "ddp=fsdp")
    for name in ("train/loss", "train/grad_norm"):
        curves = ([row[name] for row in rows] for rows in (found, expected))
        assert next(curves) == pytest.approx(next(curves), rel=GPU_TOLERANCE["bf16"])


def test_grpo_draws_and_learns_as_on_the_cpu(machine, tmp_path):
    keys = *LLAMA, "objective=grpo", "objective.group_size=4", "generate.max_tokens=5", REWARD
    keys += (f"data.path={write_pairs(tmp_path / 'pairs.jsonl')[0]}",)
    found = machine.train(tmp_path / "gpu", *keys, "parallel.dp=2")
    for row, expected in zip(found, train(tmp_path / "cpu", *keys), strict=True):
        assert row == pytest.approx(expected, rel=GPU_TOLERANCE["fp32"], abs=1e-5)
