"""A plan's figures against real ranks."""

import pytest
import torch

from runner.config import keys
from runner.distributed.mesh import Mesh
from runner.pipeline import stage
from tests.support import on_ranks, tiny_config
from tests.support.observing import estimate_of, observe_step

LLAMA = "model=llama model.gated=true model.bias=false model.activation=silu model.kv_heads=2"
T5 = "model=t5 model.layers=2 model.bias=false model.vocab_size=357"

LAYOUTS = [
    "train.micro_batch=3 model.dropout=0.1 ema.decay=0.9",
    "precision=bf16 model.attention_dropout=0.1 optim.name=sgd optim.momentum=0.9",
    "train.recompute=true train.freeze=[embedding.*] optim.name=sgd",
    "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true precision=fp16",
    "parallel.tp=2 parallel.sequence_parallel=true train.recompute=true model.dropout=0.1",
    "parallel.pp=2 parallel.virtual_stages=2 train.micro_batch=4 train.freeze=[emb*,blocks.0.*]",
    "parallel.dp=3 optim.zero=true ema.decay=0.9 ddp=local ddp.reduce_dtype=bf16",
    "parallel.dp=3 ddp=fsdp model.tied=false ema.decay=0.9",
    f"{LLAMA} parallel.tp=2 precision=bf16 data.isolate_documents=true",
    "parallel.dp=4 ddp=fsdp ddp.shard_size=2 precision=bf16 train.micro_batch=1",
    f"{LLAMA} parallel.cp=2 parallel.dp=2 optim.zero=true train.recompute=true",
    f"{LLAMA} parallel.cp=2 model.window=5",
    f"{T5} parallel.pp=3",
    "model.moe.experts=4 parallel.dp=4 parallel.ep=2 optim.zero=true train.micro_batch=3",
    "train.exact=true parallel.tp=2 parallel.dp=2 parallel.sequence_parallel=true",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_and_traffic_are_those_of_real_ranks(layout):
    config = tiny_config("train.micro_batch=2", "precision.loss_scale.initial=1", *layout.split())
    estimate = estimate_of(config)
    ranks = on_ranks(observe_step, config)

    width = config.parallel.tp * config.parallel.replicas
    planned, real = estimate.memory._asdict(), ranks[estimate.rank]
    stage_mates = ranks[estimate.rank - estimate.rank % width :][:width]
    for part in ("weights", "gradients", "optimizer", "ema"):
        assert planned[part] == real[part], part
        step_counters = 4 * 70  # a later shard may cross more parameters than the first
        assert max(rank[part] for rank in stage_mates) <= real[part] + step_counters, part
    assert planned["activations"] == pytest.approx(real["activations"], rel=0.05)
    for kind, sent in estimate.traffic._asdict().items():
        assert sent == pytest.approx(max(rank["sent"][kind] for rank in ranks), rel=0.1), kind


@pytest.mark.fast
@pytest.mark.parametrize("model", ["model=gpt", LLAMA])
def test_activations_on_a_gpu_are_those_under_pytorchs_autocast(model, monkeypatch):
    config = tiny_config("precision=bf16", "train.micro_batch=12", *model.split())
    estimate = estimate_of(keys.replace(config, {"device": "cuda"}))
    monkeypatch.setattr(stage, "autocast", lambda dtype, _: torch.autocast("cpu", dtype))
    real = observe_step(Mesh(config.parallel), config)
    assert estimate.memory.activations == pytest.approx(real["activations"], rel=0.05)
