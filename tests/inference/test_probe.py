import pytest
import torch

from tests.support import last_checkpoint, saved_tensors, train
from tests.support.generation import LIVELY, generate


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.tp=2 parallel.dp=2 parallel.sequence_parallel=true ddp=fsdp",
        "parallel.pp=2 parallel.virtual_stages=2 parallel.dp=2 parallel.ep=2 model.moe.experts=2",
    ],
)
def test_samples_show_and_leave_the_run_as_it_was(tmp_path, capfd, layout):
    run = *LIVELY, "eval.every=1", "model.dropout=0.1", "model.attention_dropout=0.1"
    sampling = "generate.during_training=[abc]", "generate.max_tokens=12"
    plain = train(tmp_path / "plain", *run, *layout.split())
    assert train(tmp_path / "sampled", *run, *layout.split(), *sampling) == plain
    said = capfd.readouterr().out
    weights = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("plain", "sampled"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    [row] = generate(tmp_path, tmp_path / "sampled", ["abc"])
    assert repr(row["text"])[1:-1] in said
