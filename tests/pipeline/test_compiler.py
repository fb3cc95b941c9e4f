"""`train.compile` traces the blocks and changes no gradient."""

import functools

import pytest
import torch

from runner.assembly import get_model
from runner.nn.batch import Batch
from runner.train.trainer import Trainer
from tests.support import assemble, on_ranks, pieces, tiny_config
from tests.support.observing import some_samples
from tests.support.steps import one_step


def compiled_step(mesh, config):
    torch.compiler.reset()  # a single rank runs in this process, after other tests' compilations
    graphs = []

    def backend(graph, inputs):  # traces both passes, but needs no C++ compiler
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        return one_step(mesh, config)[2], len(graphs)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pp=2 precision=bf16",
        "parallel.dp=2 optim.zero=true precision=bf16",
        "parallel.dp=2 ddp=fsdp precision=bf16 train.recompute=true",
        "model=llama model.moe.experts=4 train.recompute=true",
        "parallel.tp=2 model.attention_dropout=0.2 train.recompute=selective",
        "parallel.tp=2 model=llama parallel.sequence_parallel=true train.recompute=selective",
        "parallel.tp=2 parallel.dp=2 ddp=fsdp "
        "train.freeze=[embedding.*,blocks.0.attention_norm.*,blocks.*.key.*]",
    ],
)
def test_compiled_blocks_give_the_same_gradients(layout):
    run = ("model.dropout=0.1", "train.micro_batch=6", *layout.split())
    expected = assemble(raw for _, _, raw, _ in on_ranks(one_step, tiny_config(*run)))
    found, graphs = zip(
        *on_ranks(compiled_step, tiny_config(*run, "train.compile=true")), strict=True
    )
    torch.testing.assert_close(assemble(found), expected, rtol=1e-4, atol=1e-7)
    # A block is one graph, which equal blocks share, and the loss is two. The block after the
    # frozen embedding has its own, as its input needs no gradient.
    assert graphs == (
        (1, 3) if "pp" in layout else (4,) * 4 if "freeze" in layout else (3,) * len(graphs)
    )


def gradients_with(before, after, mesh, config):
    """`before` and `after` get the model's layers, on either side of their compilation."""
    before((model := get_model(config, mesh)).layers())
    trainer = Trainer(config, model)
    after(model.layers())
    with torch.compiler.set_stance(force_backend="aot_eager"):
        trainer.backward(some_samples(config, config.train.global_batch))
    return pieces(model.trainable, lambda shard: shard.grad)


def assert_compiling_changes_no_gradient(*keys, before=len, after=len):
    work = functools.partial(gradients_with, before, after)
    eager, compiled = (
        assemble(on_ranks(work, tiny_config(*keys, f"train.compile={setting}")))
        for setting in (False, True)
    )
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("when", "is_compiled"), [("before", True), ("after", False)])
def test_a_hook_on_one_of_several_equal_blocks_takes_effect(when, is_compiled):
    """A model's own hook is compiled. A callback's, which comes later, runs in eager mode."""

    def double(module, inputs, output):
        compiling.append(torch.compiler.is_compiling())
        return 2 * output

    compiling = []
    hook = {when: lambda layers: layers["blocks.2"].mlp.register_forward_hook(double)}
    assert_compiling_changes_no_gradient(**hook)
    assert compiling == [False, is_compiled]


def test_t5_with_attention_dropout_gives_the_same_gradients():
    keys = "model=t5 model.vocab_size=357 model.layers=2 model.attention_dropout=0.2"
    assert_compiling_changes_no_gradient(*keys.split(), "train.micro_batch=4")


def test_compiled_code_copies_all_of_a_batch():
    assert set(Batch._ATTRIBUTES) == set(vars(Batch({})))
