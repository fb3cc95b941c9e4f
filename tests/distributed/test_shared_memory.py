import os
import sys

import pytest
import torch
import torch.distributed as dist

from runner.distributed.groups import wait
from runner.distributed.shared_memory import SLOT_BYTES, SharedMemoryAllReduce
from tests.support import on_ranks, tiny_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems sum through gloo")


def sums(mesh, config):
    """Sums of all sizes and types, two at a time, against gloo's."""
    torch.manual_seed(mesh.rank)
    shapes = [(), (0,), (3, 5), (1000,), (SLOT_BYTES // 4 + 1,), *[(7,)] * 30]
    equal = []
    for shape, dtype in zip(
        shapes, [torch.float32, torch.bfloat16, torch.int64] * 12, strict=False
    ):
        ours = [torch.randint(-9, 9, shape).to(dtype) for _ in range(2)]
        theirs = torch.stack(ours)
        wait([work for tensor in ours for work in mesh.tp.start_all_reduce_(tensor)])
        dist.all_reduce(theirs)
        equal.append(torch.equal(torch.stack(ours), theirs))
    return mesh.tp.shared is not None, all(equal)


def test_sums_through_memory_equal_gloos():
    assert on_ranks(sums, tiny_config("parallel.tp=3")) == [(True, True)] * 3


def sum_without_memfd_create(mesh, config):
    vars(os).pop("memfd_create", None)
    shared, tensor = SharedMemoryAllReduce.connect(dist.group.WORLD), torch.tensor(mesh.rank + 1)
    shared.start_all_reduce_(tensor)
    shared.wait()
    return tensor.item()


def test_it_works_on_a_python_without_memfd_create_such_as_condas():
    assert on_ranks(sum_without_memfd_create, tiny_config("parallel.tp=2")) == [3, 3]
