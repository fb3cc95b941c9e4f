"""DPO, distillation and GRPO on GPUs."""

import pytest

from tests.support import train
from tests.support.post_training import REWARD, write_pairs
from tests.support.runs import GPU_RUN, GPU_TOLERANCE

pytestmark = pytest.mark.gpu

LLAMA = *GPU_RUN, "model=llama", "model.kv_heads=2", "model.layers=2"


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


def test_grpo_trains_on_what_its_sampler_drew(machine, tmp_path):
    """A GPU has another generator, so it draws other tokens than the CPU."""
    keys = "objective=grpo", "objective.group_size=4", "generate.max_tokens=5", REWARD
    data = f"data.path={write_pairs(tmp_path / 'pairs.jsonl')[0]}"
    rows = machine.train(tmp_path / "gpu", *LLAMA, *keys, data, "precision=bf16", "parallel.dp=2")
    assert all(row["train/logprob_gap"] < 0.02 < row["train/grad_norm"] for row in rows)
