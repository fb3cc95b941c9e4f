import pytest
import torch
import yaml

from runner.__main__ import main
from runner.nn.dropout import fork_rng_per_rank
from tests.support import on_ranks, refusal, tiny, tiny_config


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("model.name=bert", "pick model=deepseek_v3 or gemma3 or gpt"),
        ("model=llama model.kv_heads=3", "try model.kv_heads=2 or 4"),
        ("model.hidden=48 model.heads=6 model.kv_heads=2 parallel.tp=3", "try parallel.tp=2"),
        ("model=llama model.kv_heads=2 parallel.tp=8", "model.heads=4 doesn't divide"),
        ("model=gpt_neox model.rope.fraction=0.4", "is 3 of a head's 8 features"),
        ("model=mistral model.window_pattern=FFFFS", "to none of the 4 layers"),
        ("model=mistral model.window_pattern=LG", "model.window_pattern"),
        ("model=t5 model.qk_norm=true", "needs a decoder-only family"),
        ("model.moe.experts=2 model.moe.dense_layers=4", "leave one for the experts"),
        ("model.moe.experts=2 model.moe.dense_layers=[0,4]", "counted from 0"),
        ("model=llama model.hidden=36", "try model.head_size=10"),
        ("model=t5 parallel.pp=2 parallel.split_rank=2", "try parallel.split_rank=1"),
        ("model=t5 parallel.pp=6 parallel.split_rank=1", "try parallel.split_rank=2"),
        ("model=t5 model.moe.experts=2", "T5 is dense"),
        ("model=t5 model.vocab_size=300", "needs 357 ids"),
        ("model.moe.experts=1", "try model.moe.top_k=1"),
        ("model.moe.experts=3 parallel.dp=2 parallel.ep=2", "model.moe.experts=2 or 4"),
        ("model.attention=nowhere.py:Mine", "there is no file nowhere.py"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_a_mend(command, said, tmp_path, capfd):
    assert said in refusal(capfd, *tiny(f"run_dir={tmp_path}/run", *command.split()))


@pytest.mark.parametrize("choice", ["model=llama", "model.name=llama"])
def test_a_family_brings_its_defaults_and_keeps_an_experiments_sizes(choice, capfd):
    assert main(["+exp=t5_tp2_pp2", choice, "--cfg", "job"]) == 0
    model = yaml.safe_load(capfd.readouterr().out)["model"]
    assert (model["name"], model["layers"]) == ("llama", 3)
    assert (model["activation"], model["gated"], model["bias"]) == ("silu", True, False)


def draws(mesh, config):
    torch.manual_seed(0)
    found = []
    for _ in range(2):
        with fork_rng_per_rank(mesh.tp, mesh.device):
            found.append(torch.rand(()).item())
    return found, torch.rand(()).item()


def test_attention_dropout_differs_between_ranks_and_leaves_them_agreeing():
    (first, after), (second, other_after) = on_ranks(draws, tiny_config("parallel.tp=2"))
    assert len({*first, *second}) == 4
    assert after == other_after
