"""Checks of attention within documents, which run on any device."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from runner.assembly import get_model
from runner.kernels.attention import generator_of
from runner.kernels.document_attention import attend_within_documents
from runner.kernels.host import new_handle
from runner.kernels.matmul import DTYPES
from runner.nn.layer import layers_in
from runner.train.objectives.base import micro_batches
from runner.train.trainer import Trainer
from tests.support import pieces

LLAMA = ("model=llama", "model.kv_heads=2", "model.layers=2", "model.init_std=0.3")
LENGTHS = [[1, 70, 3, 3, 40, 1, 32], [150], [75, 75], [1] * 150]
COMPILED = (*LLAMA, "model.attention_dropout=0.1", "model.moe.experts=4", "model.init_std=0.1")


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
            for module in layers_in([block]):
                module.precompute(batch)
            with batch.around_compiled():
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
