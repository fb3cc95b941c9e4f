"""Variable-length attention, grouped matmuls and norms on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from runner.kernels.decode_attention import attend_to_prefixes, suits_decode_kernel
from runner.kernels.grouped_matmul import grouped_linear, has_grouped_kernel
from tests.cuda.measuring import host_syncs, syncs_of_a_step
from tests.support import attention, on_ranks, tiny_config
from tests.support.kernels import check_loss, check_mixed_rows, check_norm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "head_size", "tolerance"),
    [(torch.bfloat16, 8, 2**-7), (torch.bfloat16, 6, 2**-7), (torch.float32, 6, 1e-5)],
)
def test_isolated_documents_match_a_dense_mask(machine, dtype, head_size, tolerance):
    errors = machine.call(attention.errors_against_a_dense_mask, "cuda", dtype, head_size)
    assert max(errors) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.float32, 1e-5)])
def test_backward_uses_the_dropout_mask_of_forward(machine, dtype, tolerance):
    machine.call(attention.check_dropout, "cuda", dtype, tolerance)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_a_norm_matches_float64_and_saves_only_its_input(machine, name, compiled):
    machine.call(check_norm, name, torch.bfloat16, "cuda", compiled)


def check_decode_attention(key_heads):
    """The cache has a slot before the rows', and NaN wherever no row may look."""
    torch.manual_seed(0)
    lengths, cache = [5, 1, 70], torch.full((2, 4, key_heads, 128, 16), torch.nan).bfloat16()
    for row, length in enumerate(lengths):
        cache[:, 1 + row, :, :length].normal_()
    query = torch.randn(3, 1, 4, 16).bfloat16().transpose(1, 2)
    key, value = cache.cuda()[:, 1:, :, :70].unbind()
    assert suits_decode_kernel(key)
    found = attend_to_prefixes(query.cuda(), key, value, lengths, scale=0.3).cpu()
    for row, length in enumerate(lengths):
        inputs = (x[None].double() for x in (query[row], *cache[:, 1 + row, :, :length]))
        expected = F.scaled_dot_product_attention(*inputs, scale=0.3, enable_gqa=True)[0]
        assert (found[row] - expected).norm() <= 2**-7 * expected.norm()


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_decode_attention_matches_float64(machine, key_heads):
    if machine.call(compute_capability) < 8:
        pytest.skip("this GPU has no flash attention")
    machine.call(check_decode_attention, key_heads)


def test_each_row_of_a_batch_is_drawn_by_its_own_settings(machine):
    machine.call(check_mixed_rows, "cuda")


@pytest.mark.parametrize("tokens", [5, 600])
def test_a_padded_vocabulary_matches_float64(machine, tokens):
    machine.call(check_loss, "cuda", tokens)


def check_grouped_linear(counts):
    torch.manual_seed(0)
    x, grad = torch.randn(sum(counts), 16).bfloat16(), torch.randn(sum(counts), 24).bfloat16()
    inputs = x, torch.randn(len(counts), 24, 16), torch.randn(len(counts), 24)
    ours = [tensor.cuda().requires_grad_() for tensor in inputs]
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32)
    found = grouped_linear(*ours, ends.cuda() if has_grouped_kernel(*ours[:2]) else ends)
    x, weight, bias = exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = torch.cat(list(map(F.linear, x.split(counts), weight, bias)))
    results = found, *torch.autograd.grad(found, ours, grad.cuda())
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for a, b in zip(results, wanted, strict=True):
        assert a.shape == b.shape and (a.cpu() - b).norm() <= 2**-7 * b.norm()


@pytest.mark.parametrize("counts", [[3, 0, 17, 1, 0], [0, 0]])
def test_a_grouped_linear_matches_float64(machine, counts):
    machine.call(check_grouped_linear, counts)


def compute_capability():
    return torch.cuda.get_device_properties(0).major


@pytest.mark.parametrize(
    ("keys", "each"),
    [
        ("precision=bf16 data.isolate_documents=true model.attention_dropout=0.1", 0),
        ("precision=bf16 model=llama parallel.dp=2 parallel.ep=2", 1),
        ("precision=bf16 model.ffn_hidden=20", 1),
        ("precision=fp32", 1),
        ("precision=fp32 parallel.dp=2 parallel.ep=2", 1),
    ],
)
def test_the_host_syncs_of_a_layer_of_experts(machine, keys, each):
    batch = "train.global_batch=4", "train.micro_batch=2"
    config = tiny_config(
        "device=cuda", "model.moe.experts=4", "model.layers=3", *batch, *keys.split()
    )
    if config.parallel.world_size > len(machine.gpus):
        pytest.skip("ranks that share a GPU wait for it at every collective")
    if not each and machine.call(compute_capability) not in (9, 10):
        pytest.skip("this GPU has no grouped matmul kernel")
    passes = 3 * 2 // config.parallel.dp  # layers × micro-batches
    for syncs in machine.call(on_ranks, syncs_of_a_step, config):
        assert len(syncs) == 1 + each * passes, syncs  # a dense step has one


def syncs_of_grouped_mm(dtype):
    x, ends = torch.ones(8, 8, dtype=dtype).cuda(), torch.tensor([8], dtype=torch.int32).cuda()
    return len(host_syncs(lambda: F.grouped_mm(x, x[None], offs=ends)))


def test_pytorchs_own_loop_over_groups_counts_as_a_sync(machine):
    assert machine.call(syncs_of_grouped_mm, torch.float16) == 1


def test_blocks_compile_to_one_graph_for_any_documents_and_routing(machine):
    config = tiny_config(*attention.COMPILED, "device=cuda", "precision=bf16", "model.moe.top_k=4")
    machine.call(on_ranks, attention.check_compiled_blocks, config)
