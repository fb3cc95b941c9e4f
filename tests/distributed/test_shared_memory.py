import os
import sys

import pytest
import torch
import torch.distributed as dist

from runner.distributed.groups import wait
from runner.distributed.shared_memory import INTEGERS_AT_ONCE, SLOT_BYTES, SharedMemoryAllReduce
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
    large = [torch.randint(-(2**60), 2**60, (2 * INTEGERS_AT_ONCE + n,)) for n in (1, 0)]
    theirs = torch.cat(large)
    works = [work for tensor in large for work in mesh.world.start_all_reduce_(tensor)]
    wait(works[::-1])  # as buckets are waited for
    dist.all_reduce(theirs)
    equal.append(torch.equal(torch.cat(large), theirs))
    is_shared = mesh.tp.shared is not None and not any(isinstance(w, dist.Work) for w in works)
    return is_shared, all(equal)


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
