"""The chunked delta rule and the short convolution, against their definitions in float64."""

import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch
import torch.nn.functional as F

from runner.kernels import fla
from runner.kernels.causal_convolution import causal_convolution
from runner.kernels.delta_rule import FORGET, delta_rule, delta_step_

pytestmark = pytest.mark.fast


def token_by_token(query, key, value, log_decay, rate, state=None):
    groups = value.size(2) // key.size(2)
    query, key = (
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(groups, 2)
        for x in (query, key)
    )
    if state is None:
        state = value.new_zeros(len(value), value.size(2), key.size(3), value.size(3))
    outputs = []
    for q, k, v, g, b in zip(*(x.unbind(1) for x in (query, key, value, log_decay, rate))):  # noqa: B905
        state = state * g.exp()[..., None, None]
        error = v - torch.einsum("bhk,bhkv->bhv", k, state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", b, k, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state) / key.size(3) ** 0.5)
    return torch.stack(outputs, 1), state


def random_inputs(length, decay=0.1, key_heads=2, key=8, heads=4):
    torch.manual_seed(0)
    query, keys = torch.randn(2, 2, length, key_heads, key)
    value, log_decay = torch.randn(2, length, heads, 6), -decay * torch.rand(2, length, heads)
    return [query, keys, value, log_decay, 2 * torch.randn(2, length, heads)]


def with_gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    output, *others = function(*leaves)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *others, *torch.autograd.grad(output, leaves, grad.to(output.dtype))


def assert_follows_the_definition(inputs, tolerance=3e-6):
    def defined(*inputs):
        return token_by_token(*inputs[:4], inputs[4].sigmoid())

    expected = with_gradients(defined, [x.double() for x in inputs])
    for found, exact in zip(with_gradients(delta_rule, inputs), expected, strict=True):
        assert (found - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize(
    ("length", "sizes"),
    [(1, {}), (16, {}), (53, {}), (70, {"key": 48, "key_heads": 4}), (130, {"key": 128})],
)
def test_both_passes_at_each_chunk_length(length, sizes):
    assert_follows_the_definition(random_inputs(length, **sizes))


@pytest.mark.parametrize("decay", [0, 30, 1e4])
def test_no_decay_and_strong_ones(decay):
    inputs = random_inputs(100, decay)
    inputs[3][:, 1::3] = -0.01  # weak ones among them keep their precision
    assert_follows_the_definition(inputs)


def test_a_long_sequence_of_nearly_equal_keys_that_is_never_forgotten():
    inputs = random_inputs(1024, decay=0, key_heads=1, heads=1)
    inputs[1], inputs[4] = 1 + 0.3 * inputs[1], inputs[4] + 6
    assert_follows_the_definition(inputs, tolerance=2e-5)


def test_forgetting_leaves_nothing_of_the_tokens_before():
    inputs = random_inputs(60)
    inputs[3][:, 21], inputs[2][:, :21] = FORGET, 1e30
    alone, _ = delta_rule(*(x[:, 21:] for x in inputs))
    torch.testing.assert_close(delta_rule(*inputs)[0][:, 21:], alone)


def test_chunks_and_single_steps_continue_from_a_state():
    inputs = random_inputs(40)
    expected, last = delta_rule(*inputs)
    first, state = delta_rule(*(x[:, :19] for x in inputs))
    step = delta_step_(*(x[:, 19:20] for x in inputs), state)
    rest, state = delta_rule(*(x[:, 20:] for x in inputs), state)
    torch.testing.assert_close((torch.cat([first, step, rest], 1), state), (expected, last))


def test_the_operator_describes_its_results_to_the_compiler():
    inputs = [x.requires_grad_() for x in random_inputs(20)]
    checks = "test_schema", "test_faketensor"
    report = torch.library.opcheck(
        torch.ops.lockstep.delta_rule, (*inputs, None), test_utils=checks
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("lengths", [[9], [1, 2, 6]])
def test_the_convolution_takes_each_document_by_itself(width, lengths):
    torch.manual_seed(0)
    inputs = torch.randn(2, 9, 5), torch.randn(5, 1, width)
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).expand(2, -1)

    def separately(x, weight):
        parts = (F.pad(part.mT, (width - 1, 0)) for part in x.split(lengths, 1))
        return [torch.cat([F.conv1d(part, weight, groups=5).mT for part in parts], 1)]

    def ours(x, weight):
        return [causal_convolution(x, weight, documents if lengths[1:] else None)]

    torch.testing.assert_close(with_gradients(ours, inputs), with_gradients(separately, inputs))


def right_kernel(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    assert output_final_state and use_qk_l2norm_in_kernel
    output, last = token_by_token(*(x.float() for x in (q, k, v, g, beta)), initial_state)
    return output.to(q.dtype), last


def wrong_kernel(q, k, v, g, beta, **options):
    return right_kernel(q, k, v, 2 * g - g.detach(), beta, **options)  # only in backward


def refusing_kernel(*_, **__):
    raise RuntimeError("not on this GPU")


def install_as_fla(kernel, monkeypatch):
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        module = types.ModuleType(name)
        module.__spec__, module.chunk_gated_delta_rule = ModuleSpec(name, None), kernel
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [(right_kernel, None), (wrong_kernel, "off by 100%"), (refusing_kernel, "not on this GPU")],
)
def test_flash_linear_attention_is_used_only_if_it_agrees(kernel, problem, monkeypatch):
    install_as_fla(kernel, monkeypatch)
    monkeypatch.setattr(fla.log, "warning", lambda _, text: warnings.append(text))
    warnings = []
    assert fla.fla_works.__wrapped__(torch.device("cpu"), (1, 2), (8, 4)) == (problem is None)
    assert [problem in warning for warning in warnings] == [True] * bool(problem)


def test_flash_linear_attention_leaves_a_compiled_graph_whole(monkeypatch):
    install_as_fla(torch.compiler.disable(right_kernel), monkeypatch)
    compiled = torch.compile(fla.fla_delta_rule, backend="aot_eager", fullgraph=True)
    inputs = random_inputs(20)
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(delta_rule, inputs))
