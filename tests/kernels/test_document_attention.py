"""Isolated documents: variable-length attention against a dense mask."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.kernels import document_attention
from runner.kernels.host import value_of
from runner.nn.batch import Batch
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, tiny_config
from tests.support.attention import (
    COMPILED,
    LLAMA,
    check_compiled_blocks,
    check_dropout,
    errors_against_a_dense_mask,
    gradients,
    samples_of,
)


@pytest.mark.fast
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_outputs_and_gradients_match_a_dense_mask(dtype, tolerance):
    assert max(errors_against_a_dense_mask("cpu", dtype, 6)) < tolerance


@pytest.mark.fast
def test_backward_uses_the_dropout_mask_of_forward():
    check_dropout("cpu", torch.float32, 1e-6)


@pytest.mark.parametrize(
    "layout", ["", "parallel.tp=2 parallel.sequence_parallel=true train.recompute=true"]
)
def test_a_models_gradients_match_those_under_a_dense_mask(layout):
    expected = on_ranks(gradients, tiny_config(*LLAMA), True)
    found = on_ranks(gradients, tiny_config(*LLAMA, *layout.split()), False)
    torch.testing.assert_close(assemble(found), assemble(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.fast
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


@pytest.mark.fast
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


@pytest.mark.fast
def test_padding_at_most_doubles_the_tokens():
    offsets = np.cumsum([0, 500, *[1] * 300, 40, 90, 3])
    segments = document_attention.Segments(offsets, offsets)
    found = document_attention.blocks(segments, None, torch.device("cpu"), 0.0)
    assert sum(block.queries.numel() for block in found) <= 2 * offsets[-1]


@pytest.mark.fast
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


@pytest.mark.fast
def test_a_document_in_two_pieces_gets_the_mask():
    batch = Batch({"documents": torch.tensor([[0, 1, 0]])})
    assert batch.documents_handle is None and batch.mask[0, 0, 2].tolist() == [True, False, True]


@pytest.mark.fast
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


def test_blocks_compile_to_one_graph_for_any_documents():
    on_ranks(check_compiled_blocks, tiny_config(*COMPILED))
