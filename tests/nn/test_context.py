"""Context parallelism against one process. `test_matrix.py` has it with the other settings."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner import api
from runner.__main__ import main
from runner.assembly import get_model
from runner.config.parallel import ParallelConfig
from runner.distributed.mesh import Mesh
from runner.errors import InputError
from runner.job.layer_checks import check_cp_split
from runner.nn.context import chunks_by_rank
from runner.train.trainer import Trainer
from tests.support import (
    ROOT,
    assemble,
    assert_same_run,
    on_ranks,
    pieces,
    refusal,
    tiny,
    tiny_config,
    train,
)
from tests.support.attention import LLAMA, samples_of

EVERYTHING = (*LLAMA, "model.window=5", "model.dropout=0.1", "model.moe.experts=4")
PALM = ROOT / "examples/palm"


@pytest.mark.fast
@pytest.mark.parametrize("cp", [2, 3, 8])
def test_every_rank_has_the_same_causal_work(cp):
    chunks = chunks_by_rank(480, ParallelConfig(cp=cp))
    assert sorted(token for own in chunks for chunk in own for token in chunk) == list(range(480))
    assert len({sum(map(sum, own)) for own in chunks}) == 1


def uneven_samples(kind):
    """Some samples have labels in only one rank's tokens, and one has none."""
    samples = samples_of(16, 4, count=4)
    samples["labels"][0, 2:], samples["labels"][1], samples["labels"][2, :9] = [api.IGNORE] * 3
    if kind == "scattered documents":
        samples["documents"] %= 2
    elif kind == "own mask":  # a prefix that is seen from everywhere
        samples["mask"] = np.tile(np.tri(16, dtype=bool) | (np.arange(16) < 3), (4, 1, 1, 1))
    return samples


def backward(mesh, config, kinds):
    if config.train.compile:  # in a rank's own process. Inductor's C++ would take a minute
        backend = "aot_eager_decomp_partition"
        torch.compile = functools.partial(torch.compile, backend=backend, fullgraph=True)
    model = get_model(config, mesh)
    trainer, results = Trainer(config, model), []
    for kind in kinds:
        for layer in model.layers().values():
            if kind == "bidirectional" and hasattr(layer, "attention"):
                layer.attention._causal, layer.attention._window = False, None
        own = slice(mesh.dp.rank, None, mesh.dp.size)
        found = trainer.backward({name: x[own].copy() for name, x in uneven_samples(kind).items()})
        grads = pieces(model.trainable, lambda shard, found=found: shard.grad * found.unscale)
        results.append(({"loss": found.loss, "norm": found.norm, **found.statistics}, grads))
    return results


def assert_same_gradients(layout, kinds):
    keys = *EVERYTHING, "train.global_batch=4"
    (expected,) = on_ranks(backward, tiny_config(*keys), kinds)
    ranks = on_ranks(backward, tiny_config(*keys, *layout.split()), kinds)
    for (metrics, grads), *found in zip(expected, *ranks, strict=True):
        assert found[0][0] == pytest.approx(metrics, rel=1e-4)
        whole = assemble([own for _, own in found])
        torch.testing.assert_close(whole, assemble([grads]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.cp=3 parallel.tp=2 parallel.sequence_parallel=true train.recompute=selective",
        "parallel.cp=2 parallel.dp=2 parallel.ep=2 ddp=fsdp train.recompute=true",
    ],
)
def test_gradients_with_experts_windows_and_any_mask(layout):
    assert_same_gradients(layout, ["documents", "scattered documents", "own mask", "bidirectional"])


def test_a_block_compiles_to_one_graph():
    assert_same_gradients(
        "parallel.cp=2 train.compile=true train.recompute=selective", ["documents"]
    )


def test_a_users_model_trains_validates_and_samples_as_in_one_process(tmp_path, capfd):
    run = (
        *(f"model.provider={PALM}/palm.py:palm", f"model.loss={PALM}/extras.py:z_loss"),
        *("model.layers=2", "train.steps=3", "generate.during_training=[Once]", "generate.top_k=1"),
    )

    def samples():
        return [line for line in capfd.readouterr().out.splitlines() if "  sample" in line]

    expected, continued = train(tmp_path / "one", *run), samples()
    assert_same_run(train(tmp_path / "split", *run, "parallel.cp=2", "parallel.pp=2"), expected)
    assert samples() == continued != []


def test_verify_follows_the_routers_of_each_ranks_tokens(tmp_path):
    command = "task=verify", f"run_dir={tmp_path}", "verify.steps=1", "parallel.cp=3"
    assert main(tiny(*command, *EVERYTHING, "precision=bf16")) == 0


class Convolving(api.Mlp):
    """Its convolution starts at zero, so at first it changes nothing."""

    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.previous = api.parameter(config.hidden, initial=api.Initial())

    def forward(self, x, batch):
        return super().forward(x + self.previous * F.pad(x, (0, 0, 1, -1)), batch)


class Pooling(api.Mlp):
    def forward(self, x, batch):
        return super().forward(x + 0.1 * x.mean(1, keepdim=True), batch)


class Batched(api.Mlp):
    def __init__(self, config, mesh):
        super().__init__(config, mesh)
        self.norm, self.dropout = nn.BatchNorm1d(config.hidden), nn.Dropout()

    def forward(self, x, batch):
        return self.dropout(super().forward(self.norm(x.mT).mT, batch))


class Averaging(api.Mlp):
    def forward(self, x, batch):
        batch.add_loss(x.square().mean())
        return super().forward(x, batch)


class Counting(api.Attention):
    def prepare(self, query, key, batch):
        return query * torch.arange(query.size(2))[:, None].cos(), key


class Reversing(api.Attention):
    def forward(self, x, batch):
        return super().forward(x.flip(1), batch).flip(1)


class Noisy(api.Mlp):
    def forward(self, x, batch):
        return F.dropout(super().forward(x, batch), training=self.training)


def mean_loss(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())


def checked(*keys):
    fields = {name: torch.from_numpy(x) for name, x in samples_of(16, 2, count=2).items()}
    check_cp_split(tiny_config("parallel.cp=2", *keys), api.Batch(fields))


@pytest.mark.parametrize(
    ("key", "name", "reason"),
    [
        ("mlp", "Convolving", "blocks.0 gives other results"),
        ("mlp", "Pooling", "blocks.0 gives other results"),
        ("mlp", "Batched", "blocks.0 gives other results"),
        ("mlp", "Averaging", "blocks.0 has a loss that is not a sum"),
        ("attention", "Counting", "blocks.0 gives other results"),
        ("attention", "Reversing", "blocks.0 gives other results"),
        ("loss", "mean_loss", "mean_loss has a loss that is not a sum"),
    ],
)
def test_code_that_needs_whole_sequences_is_found(key, name, reason):
    with pytest.raises(InputError, match=reason):
        checked(f"model.{key}={__name__}:{name}")


@pytest.mark.parametrize(
    "keys",
    [
        (f"model.mlp={__name__}:Noisy",),
        (*EVERYTHING, f"model.attention={PALM}/extras.py:NormedAttention"),
    ],
)
def test_code_that_treats_each_token_alone_passes(keys):
    checked(*keys)
    model = get_model(config := tiny_config(*keys), Mesh(config.parallel))
    assert np.isfinite(Trainer(config, model).backward(samples_of(16, 2)).loss)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("model=t5", "needs a decoder-only model"),
        ("parallel.cp=9", "try data.seq_len=18, or parallel.cp=8"),
        ("ddp=fsdp ddp.shard_size=3", "must divide parallel.dp=1 × parallel.cp=2"),
        pytest.param(
            f"model.mlp={__file__}:Convolving",
            "mixes positions outside api.Attention",
            id="own layer",
        ),
    ],
)
def test_what_cannot_be_split_is_refused(keys, reason, tmp_path, capfd):
    assert reason in refusal(capfd, *tiny(f"run_dir={tmp_path}", "parallel.cp=2", *keys.split()))
