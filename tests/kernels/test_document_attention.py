"""Isolated documents: variable-length attention against a dense mask."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.kernels import document_attention
from runner.kernels.document_attention import attend_within_documents
from runner.kernels.host import new_handle, value_of
from runner.kernels.precision import DTYPES
from runner.nn.batch import Batch
from runner.nn.dropout import generator_of
from runner.train.microbatches import micro_batches
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config

LLAMA = ("model=llama", "model.kv_heads=2", "model.layers=2", "model.init_std=0.3")
LENGTHS = [[1, 70, 3, 3, 40, 1, 32], [150], [75, 75], [1] * 150]


def ids_of(lengths):
    return torch.tensor(np.stack([np.arange(len(row)).repeat(row) for row in lengths]))


def errors_against_a_dense_mask(device, dtype, head_size):
    """Of the output and the three gradients, relative to float64."""
    torch.manual_seed(0)
    ids = ids_of(LENGTHS)
    fused = torch.randn(4, 150, 8, head_size).to(dtype)
    grad = torch.randn(4, 4, 150, head_size).to(dtype)

    def results(attention, fused):
        inputs = fused.requires_grad_().transpose(1, 2).split([4, 2, 2], 1)
        output = attention(*inputs)
        return output, *torch.autograd.grad(output, inputs, grad.to(output))

    def dense(*inputs):
        mask = (ids[:, None, :, None] == ids[:, None, None]).tril()
        return F.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)

    expected = results(dense, fused.double())
    documents = new_handle(ids.numpy(), device)
    found = results(
        lambda *x: attend_within_documents(*x, documents, 0.0, None, scale=0.3), fused.to(device)
    )
    return [
        float((a.cpu() - b).detach().norm() / b.detach().norm())
        for a, b in zip(found, expected, strict=True)
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_outputs_and_gradients_match_a_dense_mask(dtype, tolerance):
    assert max(errors_against_a_dense_mask("cpu", dtype, 6)) < tolerance


def check_dropout(device, dtype, tolerance):
    """With one-hot values, the output is the matrix of attention weights after dropout."""
    torch.manual_seed(0)
    ids = ids_of([[100, 5, 23]])
    query, key, grad = torch.randn(3, 1, 2, 128, 128).to(dtype)
    inputs = [query, key, torch.eye(128, dtype=dtype).repeat(1, 2, 1, 1)]
    ours = [x.to(device, copy=True).requires_grad_() for x in inputs]
    documents = new_handle(ids.numpy(), device)
    output, other = (
        attend_within_documents(*ours, documents, 0.25, new_handle(seed, device), scale=0.05)
        for seed in (1, 2)
    )
    assert not torch.equal(output, other)
    allowed, kept = (ids[0, :, None] == ids).tril(), output.cpu() != 0
    assert kept.sum() / (2 * allowed.sum()) == pytest.approx(0.75, abs=0.02)
    q, k, v = exact = [x.double().requires_grad_() for x in inputs]
    expected = ((q @ k.mT * 0.05).masked_fill(~allowed, -torch.inf).softmax(-1) * kept / 0.75) @ v
    found = output, *torch.autograd.grad(output, ours, grad.to(device))
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for a, b in zip(found, wanted, strict=True):
        assert (a.cpu() - b).norm() < tolerance * b.norm()


def test_backward_uses_the_dropout_mask_of_forward():
    check_dropout("cpu", torch.float32, 1e-6)


def samples_of(length, documents, seed=0, count=12):
    rng = np.random.default_rng(seed)
    tokens, labels = rng.integers(257, size=(2, count, length))
    ids = np.sort(rng.integers(documents, size=(count, length)))
    return {"tokens": tokens, "labels": labels, "documents": ids, "sample_ids": np.arange(count)}


def gradients(mesh, config, dense):
    samples = samples_of(16, 4)
    if dense:
        ids = samples.pop("documents")
        samples["mask"] = np.tril(ids[:, None, :, None] == ids[:, None, None])
    model = get_model(config, mesh)
    found = Trainer(config, model).backward(samples)
    return pieces(model.trainable, lambda shard: shard.grad * found.unscale)


@pytest.mark.parametrize(
    "layout", ["", "parallel.tp=2 parallel.sequence_parallel=true train.recompute=true"]
)
def test_a_models_gradients_match_those_under_a_dense_mask(layout):
    expected = on_ranks(gradients, tiny_config(*LLAMA), True)
    found = on_ranks(gradients, tiny_config(*LLAMA, *layout.split()), False)
    torch.testing.assert_close(assemble(found), assemble(expected), rtol=1e-4, atol=1e-6)


def test_recomputation_repeats_the_attention_dropout():
    keys = (*LLAMA, "model.attention_dropout=0.5")
    plain, recomputed, without = (
        assemble(on_ranks(gradients, tiny_config(*keys, more), False))
        for more in ("train.recompute=false", "train.recompute=true", "model.attention_dropout=0")
    )
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
    assert not any(torch.allclose(plain[name], without[name]) for name in plain)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.seen += [(func, x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("documents", [1, 9])
def test_no_operator_gets_a_sequence_by_sequence_tensor(documents, dropout):
    keys = "data.seq_len=200", "model.max_positions=200", f"model.attention_dropout={dropout}"
    config = tiny_config(*LLAMA, *keys, "model.layers=1", "train.global_batch=1")
    trainer = Trainer(config, get_model(config, Mesh(config.parallel)))
    with torch.profiler.profile(record_shapes=True) as profile:  # which sees inside our operator
        trainer.backward(samples_of(200, documents, count=1))
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert any(200 in shape for shape in shapes)
    assert not [shape for shape in shapes if shape.count(200) > 1]


def test_padding_at_most_doubles_the_tokens():
    offsets = np.cumsum([0, 500, *[1] * 300, 40, 90, 3])
    segments = document_attention.Segments(offsets, offsets)
    found = document_attention.blocks(segments, None, torch.device("cpu"), 0.0)
    assert sum(block.queries.numel() for block in found) <= 2 * offsets[-1]


def test_users_layers_still_get_the_mask():
    ids = torch.tensor([[0, 0, 1]])
    batch = Batch({"documents": ids})
    assert batch.mask.int().tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]
    # Asking for the mask doesn't slow the built-in layers.
    assert value_of(batch.documents_handle).tolist() == ids.tolist()
    joined = batch.with_fields(documents=ids * 0)
    assert joined.documents_handle is None and joined.mask[0, 0, 2].all()
    assert batch.with_fields(mask=batch.mask).documents_handle is None
    assert batch.with_fields(documents=None).mask is None


def test_a_document_in_two_pieces_gets_the_mask():
    batch = Batch({"documents": torch.tensor([[0, 1, 0]])})
    assert batch.documents_handle is None and batch.mask[0, 0, 2].tolist() == [True, False, True]


@pytest.mark.parametrize("given", [False, True])
def test_the_layers_share_ropes_cos_and_sin(given):
    config = tiny_config(*LLAMA, "train.micro_batch=12", "train.recompute=true")
    trainer = Trainer(config, get_model(config, Mesh(config.parallel)))
    positions = {"positions": np.tile(np.arange(16) % 5, (12, 1))} if given else {}
    with Shapes() as shapes:
        trainer.backward(samples_of(16, 4) | positions)
    assert [shape[0] for op, shape in shapes.seen if op == torch.ops.aten.cos.default] == [
        12 if given else 1
    ]


def check_compiled_blocks(mesh, config):
    """Two blocks of experts on three batches, with recomputation, are one graph without cosines."""
    torch.compiler.reset()
    graphs, dtype = [], DTYPES[config.precision.name]
    model = get_model(config, mesh)
    blocks = [layer for name, layer in model.layers().items() if "blocks" in name]
    for bucket in model.data_parallel.buckets:  # as the pipeline does in its backward pass
        bucket.open_gradients()

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    def call(block, x, batch):
        return block(x, batch)

    def gradient(call, documents):
        def run(block, x):
            generator_of(mesh.device).manual_seed(0)
            with batch.around_compiled(block):
                return call(block, x, batch)

        (batch,) = micro_batches(samples_of(16, documents, documents, count=2), 2, mesh.device)
        torch.manual_seed(documents)
        x = first = torch.randn(2, 16, 32).to(mesh.device, dtype).requires_grad_()
        for block in blocks:
            x = checkpoint(run, block, x.to(dtype), use_reentrant=False)
        losses, batch.losses = batch.losses, None
        assert len(losses) == 2 and len(batch.records) == 2 * len(blocks[0].mlp.statistics)
        (x.square().sum() + sum(losses)).backward()
        return first.grad.float()

    compiled = torch.compile(call, backend=backend, fullgraph=True)
    for documents in (1, 3, 99):
        found, expected = gradient(compiled, documents), gradient(call, documents)
        assert (found - expected).norm() < max(1e-5, 2 * torch.finfo(dtype).eps) * expected.norm()
    assert len(graphs) == 1 and ".cos()" not in graphs[0]


COMPILED = (*LLAMA, "model.attention_dropout=0.1", "model.moe.experts=4", "model.init_std=0.1")


@pytest.mark.slow
def test_blocks_compile_to_one_graph_for_any_documents():
    on_ranks(check_compiled_blocks, tiny_config(*COMPILED))
