"""Under `train.exact`, every layout gives the bits of one process."""

import pytest

from tests.support import ROOT, train
from tests.support.runs import AWKWARD

PALM = ROOT / "examples" / "palm"
SP = "parallel.sequence_parallel=true"
MODELS = {
    "gpt": (
        "model.attention_dropout=0.1",
        "model.z_loss=1e-3",
        "clip.norm_type=3",
        "data.seq_len=12",
    ),
    "llama in bf16 with Muon": (
        *("model=llama", "precision=bf16", "optim.name=muon", "model.qk_norm=true"),
        *("data.isolate_documents=true", "model.window=5", "model.logit_cap=5", "data.seq_len=14"),
    ),
    "experts in fp16": (
        *("model=olmo2", "precision=fp16", "model.moe.experts=3", "model.moe.shared_experts=1"),
        *(
            "model.heads=6",
            "train.exact_max_tp=6",
            "precision.loss_scale.initial=1000",
            "clip.norm_type=inf",
        ),
    ),
    "experts with biases": (  # three micro-batches, so that two replicas have unequal shares
        *("model.moe.experts=4", "model.moe.balance=bias", "train.micro_batch=2"),
        "train.exact_max_tp=2",
    ),
    "t5 with LoRA": ("model=t5", "model.lora.rank=3", "data.seq_len=27"),
    "t5": ("model=t5", "data.seq_len=27", "optim.name=sgd", "optim.momentum=0.9"),
    "a user's": (
        f"model.provider={PALM}/palm.py:palm",
        f"model.loss={PALM}/extras.py:z_loss",
    ),
}
LAYOUTS = {
    "gpt": [
        ("parallel.tp=4", "train.recompute=selective", SP),
        ("parallel.pp=2", "parallel.dp=2", "optim.zero=true", "train.recompute=true"),
    ],
    "llama in bf16 with Muon": [("parallel.tp=2", "parallel.dp=2", "ddp=fsdp", SP)],
    "experts in fp16": [
        ("parallel.tp=3",),
        ("parallel.dp=3", "parallel.ep=3", "train.recompute=selective"),
    ],
    "experts with biases": [("parallel.tp=2", "parallel.dp=2", "parallel.ep=2", "optim.zero=true")],
    "t5 with LoRA": [("parallel.tp=2",)],
    "t5": [("parallel.tp=2", "parallel.pp=2", "parallel.virtual_stages=2")],
    "a user's": [("parallel.tp=2",), ("parallel.dp=3",)],
}


@pytest.mark.parametrize("name", MODELS)
def test_layouts_give_equal_rows(name, tmp_path):
    expected = train(tmp_path / "one", *AWKWARD, *MODELS[name])
    assert len({row["train/checksum"] for row in expected}) > 1
    for index, layout in enumerate(LAYOUTS[name]):
        assert train(tmp_path / str(index), *AWKWARD, *MODELS[name], *layout) == expected, layout
