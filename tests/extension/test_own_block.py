"""`model.block`, and the tensors that blocks pass to later ones."""

import functools
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from runner import api
from runner.__main__ import main
from runner.assembly import get_model
from runner.config import keys
from runner.config.family import family_named, family_names
from runner.distributed.mesh import Mesh
from runner.job.layer_checks import check_cp_split, check_tp_split
from runner.models.describe import describe
from runner.nn.batch import Batch
from runner.pipeline.objective import Objective
from runner.pipeline.pipeline import Pipeline
from runner.train.trainer import Trainer
from tests.support import (
    ROOT,
    USER_CODE,
    assemble,
    metrics,
    on_ranks,
    pieces,
    refusal,
    tiny,
    tiny_config,
    train,
)
from tests.support.steps import one_step, uneven_samples

EXAMPLES, OWN = ROOT / "examples/blocks", USER_CODE / "own_blocks.py"
BLOCKS = {
    "unet": f"{EXAMPLES}/unet.py:UNetBlock",
    "value_residual": f"{EXAMPLES}/value_residual.py:ValueResidualBlock",
    "relaying": f"{OWN}:Relaying",
}
LIVELY = "model.init_std=0.2", "model.layers=5", "train.micro_batch=3"
TOKENS = torch.arange(32).view(2, 16)


def plain_logits(kind, w, tokens):
    """A GPT of five blocks of this `kind`, in plain PyTorch."""

    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, [32], w[f"{name}.weight"], w[f"{name}.bias"])

    x = first = w["embedding.tokens.weight"][tokens] + w["embedding.positions"][: tokens.size(1)]
    outputs, values, branches, total = [], [], [], 0
    for index, block in enumerate(f"blocks.{index}" for index in range(5)):
        if kind == "unet" and index > 2:
            x = x + w[f"{block}.skip_gain"] * outputs[4 - index]
        y = norm(x, f"{block}.attention_norm")
        q, k, v = (linear(y, f"{block}.attention.{part}") for part in ("query", "key", "value"))
        values.append(v)
        if kind == "value_residual" and index:
            v = (1 - w[f"{block}.value_mix"]) * v + w[f"{block}.value_mix"] * values[0]
        heads = (t.unflatten(-1, (4, 8)).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        branches.append(y := linear(y, f"{block}.attention.out"))
        if kind == "relaying":
            y = 2 * y + (branches[-2] if index else 0) + (first if index in (1, 2) else 0)
            total = total + (y if index < 4 else 0)
        x = x + y
        y = F.gelu(linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up"))
        outputs.append(x := x + linear(y, f"{block}.mlp.down"))
    return norm(x + total, "head.norm") @ w["embedding.tokens.weight"].T


def steps_of(mesh, config, variants):
    """For each variant, the weights and their gradients. No gain is left at zero."""
    results, samples = [], uneven_samples(257)
    mine = {name: np.split(array, mesh.dp.size)[mesh.dp.rank] for name, array in samples.items()}
    for changes in variants:
        own = keys.replace(config, changes)
        with (model := get_model(own, mesh)).changing_weights():
            for shard in model.shards:
                if shard.name.endswith(("skip_gain", "value_mix")):
                    shard.value.fill_(0.2 * int(shard.name.split(".")[1]))
        found = Trainer(own, model).backward(mine)
        scaled = functools.partial(lambda shard, by: shard.grad * by, by=found.unscale)
        results.append((pieces(model.shards), pieces(model.trainable, scaled)))
    return results


@pytest.mark.parametrize(
    ("layout", "recomputations"),
    [
        ("", [False]),
        ("parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true", [False, "selective"]),
        ("parallel.cp=2 parallel.pp=2 parallel.virtual_stages=2 ddp=fsdp", [True]),
    ],
)
def test_blocks_with_skips_have_the_gradients_of_plain_pytorch(layout, recomputations):
    cases = [(kind, recompute) for kind in BLOCKS for recompute in recomputations]
    variants = [{"model.block": BLOCKS[kind], "train.recompute": how} for kind, how in cases]
    ranks = on_ranks(steps_of, tiny_config(*LIVELY, *layout.split()), variants)
    samples = {name: torch.from_numpy(array) for name, array in uneven_samples(257).items()}
    for (kind, _), results in zip(cases, zip(*ranks, strict=True), strict=True):
        weights, found = map(assemble, zip(*results, strict=True))
        w = {name: tensor.double().requires_grad_() for name, tensor in weights.items()}
        logits = plain_logits(kind, w, samples["tokens"])
        F.cross_entropy(logits.flatten(0, 1), samples["labels"].flatten()).backward()
        expected = {name: tensor.grad.float() for name, tensor in w.items()}
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "more"),
    [("unet", "precision=bf16"), ("value_residual", "train.exact=true train.recompute=true")],
)
def test_the_examples_verify(kind, more, tmp_path):
    layout = "parallel.tp=2", "parallel.pp=2", f"run_dir={tmp_path}/run", *more.split()
    command = "task=verify", "verify.steps=3", "model=llama", f"model.block={BLOCKS[kind]}"
    assert main(tiny(*command, *layout)) == 0


@pytest.mark.fast
@pytest.mark.parametrize("name", ["gated.py", "unet.py", "value_residual.py"])
def test_the_examples_are_short_and_the_docs_show_them(name):
    code = (EXAMPLES / name).read_text()
    assert len(code.splitlines()) <= 20 and code in (ROOT / "docs/own-model.md").read_text()


def logits(*overrides):
    config = tiny_config(*overrides)
    model = get_model(config, Mesh(config.parallel), wrap_with_ddp=False)
    return Pipeline(model).run([Batch({"tokens": TOKENS})], Objective()).results[0]


@pytest.mark.fast
@pytest.mark.parametrize(
    "family", [n for n in family_names() if not family_named(n).encoder_decoder]
)
def test_a_block_keeps_its_familys_parts(family):
    model = f"model={family}", "model.moe.experts=2"
    for block in (f"{OWN}:Same", f"{EXAMPLES}/gated.py:GatedBlock"):
        assert torch.equal(logits(*model, f"model.block={block}"), logits(*model))


def test_swapping_a_hybrids_attention_keeps_its_other_mixers(tmp_path, capfd):
    swap = "model=qwen3_5", f"model.attention={ROOT}/examples/palm/extras.py:NormedAttention"
    layers = describe(tiny_config(*swap))
    kinds = [type(layers[f"blocks.{index}"].attention).__name__ for index in range(4)]
    assert kinds == ["DeltaNet"] * 3 + ["NormedAttention"]
    command = tiny(*swap, "model.layers=3", f"run_dir={tmp_path}")
    assert "NormedAttention has no effect" in refusal(capfd, *command)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5"])
def test_a_providers_model_may_have_the_name_of_a_family(name, tmp_path):
    def run(name):
        (tmp_path / "exp").mkdir(exist_ok=True)
        model = {"name": name, "provider": f"{ROOT}/examples/palm/palm.py:palm", "kv_heads": 2}
        preset = {"model": model | {"window": 4}}
        (tmp_path / "exp/own.yaml").write_text(f"# @package _global_\n{json.dumps(preset)}")
        sizes = tiny(f"run_dir={tmp_path / name}", "model.layers=2", "train.steps=3")
        assert main(["--config-dir", str(tmp_path), "+exp=own", *sizes]) == 0
        return metrics(tmp_path / name)

    assert run(name) == run("mine")


@pytest.mark.fast
def test_a_blocks_hook_follows_that_of_its_attention():
    class Attention(api.Attention):
        def prepare_value(self, value, x, batch):
            return value + 1

    class Block(api.Block):
        def prepare_value(self, value, x, batch):
            return value.double() * 3

    config = tiny_config()
    own, mesh = config.model.for_layer(0), Mesh(config.parallel)
    block = Block(own, mesh, api.Parts())
    assert block.attention.prepare_value(torch.ones(1), None, None).item() == 3
    block.attention = Attention(own, mesh)
    torch.testing.assert_close(
        block.attention.prepare_value(torch.ones(1), None, None), torch.tensor([6.0])
    )
    with pytest.raises(api.InputError, match="needs its parts"):
        Block(own, mesh)


@pytest.mark.fast
def test_a_skip_goes_no_further_than_its_last_use():
    config = tiny_config(*LIVELY, f"model.block={BLOCKS['unet']}", "parallel.pp=5")
    batch, passed, counts = Batch({"tokens": TOKENS.to("meta")}), (), []
    for rank in range(4):
        (stage,) = get_model(config, Mesh(config.parallel, rank, "meta"), wrap_with_ddp=False)
        passed, _ = stage(passed, batch, Objective())
        counts.append((stage.names[-1], len(passed) - 1))
    expected = {"blocks.0": 1, "blocks.1": 2, "blocks.2": 2, "blocks.3": 1, "blocks.4": 0}
    assert counts == [(name, expected[name]) for name, _ in counts]


@pytest.mark.parametrize(("kind", "recompute"), [("unet", True), ("value_residual", "selective")])
def test_compiled_blocks_share_graphs_whatever_their_skips_are_called(kind, recompute):
    run = "model.layers=6", "train.micro_batch=12", f"model.block={BLOCKS[kind]}"
    configs = [
        tiny_config(*run, f"train.recompute={recompute}", f"train.compile={on}") for on in (0, 1)
    ]
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        eager, compiled = (assemble([one_step(Mesh(c.parallel), c)[2]]) for c in configs)
    torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-7)
    assert len(graphs) == 4  # the blocks that send, those that receive, and two for the loss


def test_it_decodes_with_the_cache_and_exports(tmp_path, capfd):
    block, run = f"model.block={BLOCKS['value_residual']}", tmp_path / "run"
    train(run, *LIVELY, block, "train.steps=1", "model.max_positions=32")
    export = "task=export", f"checkpoint.load={run}", block, f"export.out={tmp_path}/out"
    assert "ValueResidualBlock is your own code" in refusal(capfd, *export)
    dropped = *export, "model.block=null", "model.new_parameters=[head.*]"
    assert "model.block=null, but" in refusal(capfd, *dropped)
    assert main([*export, "export.format=safetensors"]) == 0
    loaded = api.load(tmp_path / "out", [block])
    w, ids = dict(loaded.model.named_parameters()), list(b"skip")
    for _ in range(12):
        ids.append(int(plain_logits("value_residual", w, torch.tensor([ids]))[0, -1].argmax()))
    text = loaded.generate("skip", max_tokens=12, temperature=0)
    assert text == loaded.tokenizer.decode(ids[4:]) and len(set(ids[4:])) > 2
    assert "without the cache" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("Misusing +model.options.fault=name", "Send('erly'); did you mean early?"),
        ("Misusing +model.options.fault=never", "blocks.0 didn't call its Send('early')"),
        ("Misusing +model.options.fault=twice", "calls Send('early') twice"),
        ("Misusing +model.options.fault=unkept", "Build it in a layer's __init__"),
        ("Undeclared train.exact=true", "Send('values') without split=True"),
        ("Same model=t5", "needs a decoder-only family"),
        (f"Same model.provider={ROOT}/examples/palm/palm.py:palm", "Same has no effect"),
        (f"Gated model.attention={ROOT}/examples/palm/palm.py:SquaredReluMlp", "prepare_output"),
    ],
)
def test_misuse_is_refused(overrides, said, tmp_path, capfd):
    block, *others = overrides.split()
    command = tiny(f"run_dir={tmp_path}", f"model.block={OWN}:{block}", *others)
    assert said in refusal(capfd, *command)


def verdicts(mesh, config, variants):
    """What the checks for tp and for cp say of each variant."""
    found, batch = [], Batch({"tokens": TOKENS})
    for own in (keys.replace(config, changes) for changes in variants):
        for check, *more in ((check_tp_split, mesh), (check_cp_split,)):
            try:
                found.append(check(own, batch, *more))
            except api.InputError as error:
                found.append(str(error))
    return found


def test_the_layer_checks_follow_skips():
    variants = [{"model.block": block} for block in BLOCKS.values()]
    variants.append({"model.block": f"{OWN}:Misusing", "model.options": {"fault": "mixing"}})
    config = tiny_config("parallel.tp=2", "parallel.sequence_parallel=true")
    (*passed, of_tp, of_cp), _ = on_ranks(verdicts, config, variants)
    assert passed == [None] * 6
    assert "blocks.1 gives other results" in of_tp and "blocks.1 gives other results" in of_cp
