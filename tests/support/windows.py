"""Checks of sliding windows, which run on any device."""

import pytest
import torch
import torch.nn.functional as F

from runner.assembly import get_model
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.engine import Engine
from runner.inference.options import Options
from runner.inference.ranks import Replica
from runner.kernels.document_attention import attend_within_documents
from runner.kernels.host import new_handle
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support.attention import LLAMA, ids_of

LENGTHS = [[1, 170, 3, 3, 90, 1, 32], [300], [150, 150]]
# The window, how many of the last tokens have queries, and whether documents are isolated.
CASES = [(1, 300, False), (7, 300, True), (200, 300, False), (None, 140, True), (40, 140, False)]
GENERATING = (*LLAMA, "model.max_positions=64", "generate.batch_size=3", "generate.logprobs=true")


def band(length, window):
    behind = torch.arange(length)[:, None] - torch.arange(length)
    return (behind >= 0) & (behind < (window or length))


def largest_error(device, dtype, window, queries, isolated):
    """Of the output and the three gradients, relative to float64."""
    torch.manual_seed(0)
    ids = ids_of(LENGTHS) if isolated else None
    inputs = torch.randn(3, 4, queries, 8), *torch.randn(2, 3, 2, 300, 8)
    grad, mask = torch.randn(3, 4, queries, 8).to(dtype), band(300, window)
    if isolated:
        mask = mask & (ids[:, None, :, None] == ids[:, None, None])
    exact = [x.to(dtype).double().requires_grad_() for x in inputs]
    ours = [x.to(dtype).to(device, copy=True).requires_grad_() for x in inputs]
    expected = F.scaled_dot_product_attention(
        *exact, mask[..., -queries:, :], scale=0.3, enable_gqa=True
    )
    documents = None if ids is None else new_handle(ids.numpy(), device)
    found = attend_within_documents(*ours, documents, 0.0, None, scale=0.3, window=window)
    pairs = zip(
        (found, *torch.autograd.grad(found, ours, grad.to(device))),
        (expected, *torch.autograd.grad(expected, exact, grad.double())),
        strict=True,
    )
    size = expected.norm()  # a window of 1 gives queries and keys no gradient
    return max(((a.cpu() - b).norm() / b.norm().maximum(size)).item() for a, b in pairs)


def check_generation(mesh, config, tolerance):
    """Sequences of many lengths join and leave the batch. The second layer has no window."""
    model = get_model(config, mesh, wrap_with_ddp=False)
    model.layers()["blocks.1"].attention._window = None
    codec, window = Codec.of(config.model, byte_tokenizer()), config.model.window
    replica = Replica(model, codec, pack_weights=False)
    engine = Engine(lambda steps: [replica.run(steps[0])], 1, config.generate, cached=True)
    texts = []
    for index, length in enumerate([1, 9, 2, 40, 5, 6, 4, 17]):
        options = Options.of(config.generate.model_copy(update={"max_tokens": 3 + 5 * index % 13}))
        texts += completions(codec, [list(range(index, index + length))], options, index)
    for text in engine.complete(texts):
        drawn = [score.token for score in text.scores]
        tokens = torch.tensor([[*text.prompt, *drawn]], device=mesh.device)
        (logits,) = Pipeline(model).run([Batch({"tokens": tokens[:, :-1]})], Objective()).results
        expected = logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).flatten()
        found = [score.logprob for score in text.scores]
        assert found == pytest.approx(expected[-len(drawn) :].tolist(), abs=tolerance)
    assert [buffer.size(2) for buffer in replica.cache._buffers()] == [window, window, 64, 64]
