"""Training on GPUs gives the CPU's run."""

import pytest
import torch

from runner.__main__ import main
from runner.assembly import get_model
from runner.tracking.metrics import last_value
from runner.tracking.starts import read_starts
from tests.cuda.measuring import syncs_of_a_step
from tests.support import assert_same_run, metrics, on_ranks, tiny_config, train
from tests.support.runs import GPU_RUN, GPU_TOLERANCE

pytestmark = pytest.mark.gpu

LLAMA = "model=llama model.kv_heads=2"
# What is trained, how it is laid out, and the most GPUs that the ranks see.
CASES = [
    ("precision=bf16 ema.decay=0.9", "parallel.dp=2 optim.zero=true", None),
    ("precision=fp16", "parallel.dp=2 parallel.pp=2 ddp=local train.recompute=true", 3),
    ("model.hidden=24", "", 1),  # heads of 6 features need padding
    (f"{LLAMA} ema.decay=0.9", "parallel.dp=2 parallel.tp=2 ddp=fsdp", None),
    (f"{LLAMA} precision=bf16", "parallel.dp=2 ddp=fsdp", 1),
    (
        f"{LLAMA} precision=bf16 data.isolate_documents=true",
        "parallel.tp=2 parallel.sequence_parallel=true",
        1,
    ),
    (f"{LLAMA} model.moe.experts=4", "parallel.dp=2 parallel.ep=2", None),
    ("model.moe.experts=4", "parallel.dp=2 parallel.ep=2 ddp=local optim.zero=true", 1),
    ("model=t5", "parallel.tp=2 parallel.pp=2", None),
    ("model=t5 precision=bf16", "", 1),
]


@pytest.fixture(scope="module")
def demo_on_the_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["+exp=gpt_tp2_pp2", "device=cpu", "train.steps=12", f"run_dir={folder}"]) == 0
    return metrics(folder)


@pytest.mark.parametrize("gpus", [1, 4])
def test_the_demo_trains_on_gpus_as_on_the_cpu(machine, gpus, demo_on_the_cpu, tmp_path):
    command = ("+exp=gpt_tp2_pp2", "train.steps=12", "precision=fp32", f"run_dir={tmp_path}")
    status, output = machine.run(*command, gpus=gpus)
    assert status == 0 and "(cuda, fp32)" in output, output
    assert output.count("4 ranks share") == (min(gpus, len(machine.gpus)) < 4)
    assert_same_run(metrics(tmp_path), demo_on_the_cpu)
    (start,) = read_starts(tmp_path)
    assert (start.ranks, start.gpus) == (4, min(gpus, len(machine.gpus)))
    assert 0 < last_value(tmp_path, "perf/gpu_hours") < start.gpus * start.seconds / 3600


@pytest.mark.parametrize(("trained", "layout", "gpus"), CASES)
def test_a_resumed_run_on_gpus_matches_the_cpu(machine, trained, layout, gpus, tmp_path):
    expected = train(tmp_path / "cpu", *GPU_RUN, *trained.split())
    command = (tmp_path / "gpu", *GPU_RUN, *trained.split(), *layout.split())
    machine.train(*command, "train.stop_at=2", gpus=gpus)
    precision = next((name for name in GPU_TOLERANCE if name in trained), "fp32")
    assert_same_run(machine.train(*command, gpus=gpus), expected, GPU_TOLERANCE[precision])


def test_with_nothing_set_gpus_train_in_bf16(machine, tmp_path):
    expected = train(tmp_path / "cpu", *GPU_RUN, "precision=bf16")
    found = machine.train(tmp_path / "gpu", *GPU_RUN, "precision=auto", "parallel.pp=2")
    assert_same_run(found, expected, GPU_TOLERANCE["bf16"])
    assert "name: bf16" in (tmp_path / "gpu/config.yaml").read_text()


def test_a_run_that_began_in_fp32_stays_in_it_on_gpus(machine, tmp_path):
    expected = train(tmp_path / "cpu", *GPU_RUN)
    train(tmp_path / "both", *GPU_RUN, "train.stop_at=2")
    assert_same_run(machine.train(tmp_path / "both", *GPU_RUN, "precision=auto"), expected)


def test_a_checkpoint_moves_between_the_cpu_and_gpus(machine, tmp_path):
    expected = train(tmp_path / "cpu", *GPU_RUN)
    train(tmp_path / "both", *GPU_RUN, "train.stop_at=1")
    machine.train(tmp_path / "both", *GPU_RUN, "train.stop_at=3", "parallel.tp=2")
    assert_same_run(train(tmp_path / "both", *GPU_RUN), expected)


def determinism(*_):
    return torch.are_deterministic_algorithms_enabled()


def test_a_deterministic_run_resumes_bit_for_bit(machine, tmp_path):
    run = (*GPU_RUN, *LLAMA.split(), "precision=bf16", "parallel.dp=2", "train.deterministic=true")
    run += ("model.attention_dropout=0.1", "model.moe.experts=2")
    machine.train(tmp_path / "resumed", *run, "train.stop_at=2")
    assert machine.train(tmp_path / "resumed", *run) == machine.train(tmp_path / "whole", *run)
    for asked in (True, False):
        config = tiny_config("device=cuda", f"train.deterministic={asked}")
        assert machine.call(on_ranks, determinism, config) == [asked]


@pytest.mark.parametrize(
    "layout",
    [
        "precision=bf16 ema.decay=0.9 model.dropout=0.1",
        f"{LLAMA} parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true clip.norm_type=inf",
        "parallel.dp=2 optim.zero=true data.isolate_documents=true",
        "parallel.dp=2 ddp=local precision=fp16 precision.loss_scale.initial=1",
        "parallel.dp=2 ddp=fsdp model=t5 model.vocab_size=357 train.recompute=true",
    ],
)
def test_a_dense_step_waits_for_the_gpu_once(machine, layout):
    config = tiny_config("device=cuda", "train.micro_batch=2", "model.layers=2", *layout.split())
    if config.parallel.world_size > len(machine.gpus):
        pytest.skip("ranks that share a GPU wait for it at every collective")
    for syncs in machine.call(on_ranks, syncs_of_a_step, config):
        assert len(syncs) == 1, syncs


class SharesABuffer(torch.nn.Module):
    def __init__(self, buffer):
        super().__init__()
        self.register_buffer("table", buffer)


def keeps_one_buffer(mesh, config):
    table = torch.arange(4.0)
    layers = {"first": SharesABuffer(table), "second": SharesABuffer(table)}
    get_model(config, mesh, lambda *_: layers)
    return (
        table.is_cpu
        and layers["first"].table.is_cuda
        and layers["first"].table is layers["second"].table
    )


def test_a_shared_buffer_stays_one_tensor(machine):
    assert machine.call(on_ranks, keeps_one_buffer, tiny_config("device=cuda")) == [True]
