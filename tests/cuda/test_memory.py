"""`task=plan` against the bytes that the GPUs' allocator counts."""

import pytest
import torch

from runner.config.request import Request
from runner.data.iterators import DataIterators, Share
from runner.job.build import start_trainer
from runner.job.prepare import prepare_job
from tests.support import tiny_config
from tests.support.observing import estimate_of

pytestmark = pytest.mark.gpu

# As in the large presets, the state takes more memory than the activations, but both count.
MODEL = (
    "device=cuda model=llama precision=bf16 model.layers=4 model.hidden=128 model.kv_heads=2 "
    "model.vocab_size=512 data.seq_len=64 model.max_positions=64 train.global_batch=8 "
    "train.micro_batch=2 parallel.dp=2 train.steps=2 train.stop_at=1 eval.every=0"
)


def peak_of_one_step(job, mesh):
    """Real GPUs also hold cuBLAS's workspaces, which a plan leaves to its 10% of headroom."""
    for dtype in (torch.float32, torch.bfloat16):
        torch.ones(8, 8, dtype=dtype, device=mesh.device).matrix_power(2)
    workspaces = torch.cuda.memory_allocated()
    trainer = start_trainer(job, mesh)
    share = Share(mesh.dp.rank, mesh.dp.size)
    data = DataIterators(job.config, job.data, trainer.progress, share)
    if job.config.train.compile:  # in the first step, the autotuner takes 50 MB to flush the L2
        trainer.update(trainer.backward(next(data.train)))
        torch.cuda.reset_peak_memory_stats()
    trainer.update(trainer.backward(next(data.train)))
    return max(mesh.host.all_gather_object(torch.cuda.max_memory_allocated() - workspaces))


def peak_bytes(config):
    return prepare_job(Request(config)).run(peak_of_one_step)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("ddp", ["ddp=torch", "ddp=local optim.zero=true", "ddp=fsdp"])
def test_the_plan_is_within_a_tenth_of_the_peak(machine, ddp, compiled, tmp_path):
    keys = [*MODEL.split(), *ddp.split()]
    config = tiny_config(*keys, f"train.compile={compiled}", f"run_dir={tmp_path}")
    planned = sum(estimate_of(config).memory)
    first = machine.call(peak_bytes, config)
    machine.train(tmp_path, *keys)
    resumed = machine.call(peak_bytes, config)
    print(f"planned {planned:,}, first step {first:,}, after a resume {resumed:,}")
    assert (planned, planned) == pytest.approx((first, resumed), rel=0.1)
