"""The emulator refuses what CUDA and NCCL would, and counts what they would."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.cuda.measuring import host_syncs
from tests.support import on_ranks, tiny_config

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_emulated(machine):
    if not machine.emulated:
        pytest.skip("this machine has real GPUs")


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def add_a_cpu_tensor():
    return ones(2) + torch.ones(2)


def add_another_gpus_tensor():
    return ones(2) + torch.ones(2, device="cuda:1")


def attend_with_grouped_queries_in_fp32():
    keys = ones(1, 1, 3, 8)
    F.scaled_dot_product_attention(ones(1, 2, 3, 8), keys, keys, enable_gqa=True)


def attend_with_a_strided_mask():
    x = ones(1, 2, 3, 8)
    F.scaled_dot_product_attention(x, x, x, ones(1, 3, 3, 2).movedim(-1, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (add_a_cpu_tensor, "same device"),
        (add_another_gpus_tensor, "same device"),
        (attend_with_grouped_queries_in_fp32, "math kernel"),
        (attend_with_a_strided_mask, "math kernel"),
    ],
)
def test_a_mistake_fails(machine, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        machine.call(mistake)


def use_the_wrong_groups(mesh, _):
    messages = []
    for tensor, group in ((torch.ones(1), mesh.dp), (ones(1), mesh.host)):
        with pytest.raises(RuntimeError) as error:
            dist.all_reduce(tensor, group=group.process_group)
        messages.append(str(error.value))
    return messages


def test_a_tensor_on_the_wrong_group_fails(machine):
    config = tiny_config("parallel.dp=2", "device=cuda")
    on_nccl, on_gloo = machine.call(on_ranks, use_the_wrong_groups, config)[0]
    assert "NCCL takes no CPU tensors" in on_nccl and "gloo group" in on_gloo


def count_syncs():
    x = ones(4)
    operations = {
        "arithmetic": lambda: (x + 1).sum(),
        "asynchronous copy": lambda: torch.ones(4).to("cuda", non_blocking=True),
        "item": lambda: x.sum().item(),
        "copy to the host": x.cpu,
        "copy from the host": lambda: torch.tensor([1, 2], device="cuda"),
        "boolean index": lambda: x[x > 0],
    }
    return {name: len(host_syncs(operation)) for name, operation in operations.items()}


def test_host_syncs_are_counted(machine):
    counts = machine.call(count_syncs)
    assert (counts.pop("arithmetic"), counts.pop("asynchronous copy")) == (0, 0)
    assert counts == dict.fromkeys(counts, 1)


def measure_bytes():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = (ones(1000) * 2)[:10]
    return (
        torch.cuda.memory_allocated() - before,
        torch.cuda.max_memory_allocated() - before,
        len(kept),
    )


def test_device_bytes_are_counted(machine):
    assert machine.call(measure_bytes) == (4000, 8000, 10)
