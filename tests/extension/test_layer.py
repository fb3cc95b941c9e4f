"""A mixer in one file declares its cost, a statistic, an update, its limits and its cache."""

import pytest
import torch

from runner import api
from runner.__main__ import main
from runner.assembly import flops_per_token, get_model
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.nn.layer import Layer
from tests.support import (
    USER_CODE,
    assert_same_run,
    last_checkpoint,
    saved_tensors,
    tiny,
    tiny_config,
    train,
)

HYBRID = ("model=llama", f"model.attention={USER_CODE}/declared_mixer.py:hybrid")


@pytest.mark.fast
def test_its_cost_replaces_that_of_attention():
    attention, mixer = 4 * 32 * 32 + 2 * 32 * 16, 32 * 32 + 1000
    plain = flops_per_token(tiny_config("model=llama"))
    assert flops_per_token(tiny_config(*HYBRID)) == plain + 6 * 2 * (mixer - attention)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        (["parallel.cp=2"], "cp=1"),
        (["parallel.tp=2", "parallel.sequence_parallel=true"], "sequence_parallel=false"),
    ],
)
def test_what_it_does_not_support_is_refused_with_the_reason(layout, advice):
    config = tiny_config(*HYBRID, *layout)
    with pytest.raises(InputError) as error:
        get_model(config, Mesh(config.parallel, device="meta"))
    assert str(error.value) == (
        f"blocks.1.attention doesn't support {layout[-1]}: each token needs the sum of all before "
        f"it; try parallel.{advice}"
    )


@pytest.mark.fast
def test_counts_must_be_integers():
    with pytest.raises(InputError, match="takes integers"):
        api.Batch({}).count(Layer(), torch.ones(1))


def test_a_plan_leaves_out_what_it_does_not_support(capfd):
    plan = tiny("task=plan", *HYBRID, "plan.devices=2", "parallel.tp=2", "train.micro_batch=12")
    assert main(plan) == 0
    assert "sequence_parallel" not in capfd.readouterr().out
    assert main([*plan, "parallel.sequence_parallel=true"]) == 2
    assert "each token needs the sum" in capfd.readouterr().err


def test_it_trains_in_a_pipeline_and_generates_with_its_cache(tmp_path):
    run = (*HYBRID, "train.steps=3", "train.micro_batch=3", "model.init_std=0.2")
    rows = train(tmp_path / "split", *run, "parallel.pp=2", "parallel.dp=2")
    assert_same_run(rows, train(tmp_path / "one", *run))
    mean_position = 7.5
    assert [row["mixer/position"] for row in rows] == [2 * mean_position] * 3
    saved = saved_tensors(last_checkpoint(tmp_path / "split"))
    assert [saved[f"model/blocks.{i}.attention.seen"] for i in (1, 3)] == [3 * 12 * 16] * 2

    loaded = api.load(tmp_path / "split", HYBRID[1:])
    widths = []
    loaded.model.blocks["1"].attention.register_forward_pre_hook(
        lambda _, inputs: widths.append(inputs[0].size(1))
    )
    prompts = ["A", "To be", "or not"]
    texts = loaded.generate(prompts, max_tokens=6, temperature=0, batch_size=2)
    assert widths[-1] == 1  # so the cache was used
    for prompt, text in zip(prompts, texts, strict=True):
        ids = list(prompt.encode())
        for _ in range(6):
            ids.append(int(loaded.model([ids])[0, -1].argmax()))
        assert text == loaded.tokenizer.decode(ids[len(prompt) :])
