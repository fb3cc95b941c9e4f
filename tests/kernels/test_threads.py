"""Threads are used where they keep the bits of one thread, and nowhere else."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from runner.kernels import cpu
from runner.kernels.reproducible import padded
from runner.kernels.threaded_operators import threaded_operators
from runner.kernels.threads import CALLS_BEFORE_TRIAL, reproducible_threads

pytestmark = pytest.mark.fast


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ThreadsByOperator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func.__name__.partition(".")[0]] = torch.get_num_threads()
        return func(*args, **kwargs or {})


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).requires_grad_()


X, GAIN = random(2003, 265), random(265)


def layer(x):
    """Each of its sums, and SiLU, has other bits on more threads."""
    with threaded_operators():
        y = F.silu(F.layer_norm(x, (265,), GAIN) * x)
        return padded(F.silu, y) * y.sum() * y.cumsum(0)


def result_and_gradients(function):
    y = function(X)
    return [y, *torch.autograd.grad(y, [X, GAIN], X.detach())]


def recomputed(x):
    return checkpoint(layer, x, use_reentrant=False)


def with_its_own_checkpoint(x):
    with threaded_operators():
        return checkpoint(lambda x: F.silu(x * GAIN) * x * x.sum(), x, use_reentrant=False).mul(x)


def with_plain_attention_and_a_sparse_matrix(x):
    with threaded_operators(), sdpa_kernel(SDPBackend.MATH):
        heads = F.silu(torch.eye(2003).to_sparse_csr() @ x * GAIN)[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads)[0, 0] * x.sum()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "function",
    [layer, recomputed, with_its_own_checkpoint, with_plain_attention_and_a_sparse_matrix],
)
def test_a_layer_has_the_bits_of_one_thread(function):
    with threads(1):
        expected = result_and_gradients(function)
    with threads(3):
        assert not all(map(torch.equal, result_and_gradients(function), expected))
        with reproducible_threads():
            for _ in range(CALLS_BEFORE_TRIAL + 2):
                assert all(map(torch.equal, result_and_gradients(function), expected))
        assert torch.get_num_threads() == 3


def test_the_compiler_gets_the_graph_that_it_would_get_on_one_thread():
    graphs = []
    backend = lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph  # noqa: E731
    for count in (1, 3):
        torch.compiler.reset()
        with threads(count), reproducible_threads(), threaded_operators():
            torch.compile(lambda x: (x * x).softmax(-1), backend=backend, fullgraph=True)(X)
    assert len(graphs) == 2 and graphs[0] == graphs[1]


def test_only_what_keeps_its_bits_gets_the_threads():
    with threads(3), reproducible_threads():
        for _ in range(CALLS_BEFORE_TRIAL + 1):
            with ThreadsByOperator() as mode:
                result_and_gradients(layer)
    on_all = ("native_layer_norm", "mul", "silu")
    assert [mode.seen[name] for name in on_all] == [3, 3, 3]
    assert [mode.seen[name] for name in ("native_layer_norm_backward", "cumsum")] == [1, 1]


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, lambda x: x.flatten()[None].sum(1)])
def test_a_single_sum_never_gets_threads_though_its_trial_could_pass_by_chance(reduce):
    with threads(2), reproducible_threads(), ThreadsByOperator() as mode, threaded_operators():
        for rows in range(200, 210):
            for _ in range(CALLS_BEFORE_TRIAL + 1):
                reduce(X.detach()[:rows])
            assert set(mode.seen.values()) == {1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("splits_sums", [False, True])
def test_a_matmul_whose_threads_split_its_sums_gets_one(dtype, splits_sums, monkeypatch):
    """Even if it has so few results that, rounded to bf16, they would seldom show it."""
    used = []

    def kernel(rows, matrix, bias):
        used.append(torch.get_num_threads())
        terms = rows.float()[..., None] * matrix.float()
        parts = terms.chunk(used[-1] if splits_sums else 1, 1)
        return sum(torch.from_numpy(part.numpy().sum(1)) for part in parts).to(dtype)

    monkeypatch.setattr(cpu, "_matmul", kernel)
    with threads(2), reproducible_threads():
        for _ in range(CALLS_BEFORE_TRIAL + 1):
            cpu.matmul(torch.ones(16, 2000, dtype=dtype), torch.ones(2000, 16, dtype=dtype), None)
    assert used[-1] == (1 if splits_sums else 2)
