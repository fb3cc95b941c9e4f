"""Latent attention: its kernel, its cache, its adapters, and DeepSeek-V3 on other layouts."""

import json

import peft
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner import api
from runner.__main__ import main
from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.inference.cache import SlotCache
from runner.inference.steps import Row, Step
from runner.models.describe import describe
from runner.nn.batch import Batch
from runner.tools.verify.routing import Follower, record_choices
from runner.transforms import all_transforms
from tests.support import assert_same_run, layerwise, refusal, theirs, tiny, tiny_config, train
from tests.support.exports import export

DEEPSEEK = (
    *("model=deepseek_v3", "model.layers=2", "model.init_std=0.1", "model.latent.query_rank=6"),
    *("model.moe.groups=4", "model.moe.top_groups=2", "model.moe.ffn_hidden=12"),
)
SEQUENCE_PARALLEL = "parallel.tp=2", "parallel.sequence_parallel=true"
OWN_VALUES = """
from runner.models.latent_attention import LatentAttention

class Mine(LatentAttention):
    def prepare_value(self, value, x, batch):
        return value * x[:, None, :, :1]
"""


def attention(*overrides):
    """In eval mode, with a latent of 8 and heads of 4 plain and 4 rotary features."""
    config = tiny_config(*DEEPSEEK, *overrides)
    layer = describe(config, Mesh(config.parallel), all_transforms())["blocks.0"].attention
    generator = torch.Generator().manual_seed(0)
    weights = {n: torch.randn(t.shape, generator=generator) for n, t in layer.state_dict().items()}
    layer.load_state_dict({name: 0.3 * tensor for name, tensor in weights.items()}, assign=True)
    return layer.eval()


def inputs(rows, length):
    x = torch.randn(rows, length, 32, generator=torch.Generator().manual_seed(1))
    return x, {"tokens": torch.zeros(rows, length, dtype=torch.long)}


@torch.no_grad()
def decoded(layer, x, chunks):
    """The outputs for `x`, of which the layer gets `chunks` in turn, and the cache's tensors."""
    cache, outputs, start = SlotCache(), [], 0
    for part in x.split(chunks, 1):
        positions = torch.arange(start, start + part.size(1)).expand(len(x), -1)
        cache.prepare(Step([Row([0] * part.size(1), start)] * len(x), 0, [], 64), positions)
        batch = Batch({"tokens": positions, "positions": positions}, cache)
        outputs.append(layer(part, batch.with_fields(mask=cache.mask)))
        start += part.size(1)
    return torch.cat(outputs, 1), list(cache._buffers())


@pytest.mark.fast
@pytest.mark.parametrize("value_size", [3, 11])
def test_values_of_another_width_keep_the_fused_kernel(value_size):
    layer, (x, fields) = attention(f"model.latent.value_size={value_size}"), inputs(2, 12)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # which raises where it doesn't apply
        layer(x, Batch(fields)).sum().backward()
        decoded(layer, x, [5, 6, 1])
    assert layer.kv_up.weight.grad.all()


@pytest.mark.fast
def test_packed_documents_are_attended_to_as_separate_ones():
    layer, (x, fields) = attention(), inputs(1, 12)
    packed = layer(x, Batch(fields | {"documents": torch.tensor([[0] * 5 + [1] * 7])}))
    alone = [layer(part, Batch(inputs(1, part.size(1))[1])) for part in x.split([5, 7], 1)]
    torch.testing.assert_close(packed, torch.cat(alone, 1))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("keys", "positions"), [("", 64), ("model.window=3", 3), ("model.lora.rank=2", 64)]
)
def test_decoding_keeps_only_the_latent_and_forms_no_keys(keys, positions, monkeypatch):
    layer, (x, fields) = attention(*keys.split()), inputs(2, 12)
    expected, expansions, expand = layer(x, Batch(fields)), [], layer.kv_up.forward
    monkeypatch.setattr(layer.kv_up, "forward", lambda x: expansions.append(x) or expand(x))
    found, kept = decoded(layer, x, [4, 4, 1, 1, 1, 1])
    torch.testing.assert_close(found, expected)
    assert sum(tensor.numel() for tensor in kept) == 2 * positions * (8 + 4)
    assert len(expansions) == 2  # for the prompt's chunks


@pytest.mark.fast
@pytest.mark.parametrize("change", ["hook", "subclass", "method"])
def test_decoding_includes_a_users_changes_to_the_values(change, tmp_path):
    (code := tmp_path / "mine.py").write_text(OWN_VALUES)
    layer = attention(*[f"model.attention={code}:Mine"] * (change == "subclass"))
    if change == "hook":
        layer.kv_up.register_forward_hook(lambda _, __, output: output.tanh())
    if change == "method":
        layer.prepare_value = lambda value, x, batch: value * x[:, None, :, 1:2]
    x, fields = inputs(2, 6)
    torch.testing.assert_close(decoded(layer, x, [4, 1, 1])[0], layer(x, Batch(fields)))


@pytest.mark.fast
def test_a_presets_key_value_heads_are_ignored():
    configs = (tiny_config(*DEEPSEEK, *keys) for keys in ([], ["model.kv_heads=3"]))
    plain, grouped = (get_model(config, Mesh(config.parallel)).shards for config in configs)
    assert [shard.placement.shape for shard in grouped] == [s.placement.shape for s in plain]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.kv_heads=2", "model.kv_heads has no effect"),
        ("model.qk_norm=true", "model.qk_norm has no effect"),
        ("model.rope.fraction=1", "leaves no features of a key to come from the latent"),
        ("model.moe.groups=3", "must divide model.moe.experts=8"),
        ("model.moe.top_groups=5", "is more than model.moe.groups=4"),
        ("model.moe.top_k=5", "try model.moe.top_groups=3"),
    ],
)
def test_settings_that_do_not_fit_are_refused(key, message, tmp_path, capfd):
    assert message in refusal(capfd, *tiny(f"run_dir={tmp_path}", *DEEPSEEK, key))


def test_packed_documents_on_three_layouts_give_the_run_of_one_process(tmp_path):
    records = (json.dumps({"text": "abcdefghijk"[i % 5 : 6 + i % 7]}) for i in range(300))
    (data := tmp_path / "data.jsonl").write_text("\n".join(records))
    run = (*DEEPSEEK, f"data.path={data}", "data.isolate_documents=true", "train.micro_batch=3")
    run += ("data.split=[8,2,0]", "model.moe.balance_weight=0.1")
    train(tmp_path / "split", *run, *SEQUENCE_PARALLEL, "train.stop_at=2")
    train(tmp_path / "split", *run, "parallel.cp=2", "train.recompute=selective", "train.stop_at=4")
    last = "parallel.dp=2", "parallel.ep=2", "ddp=fsdp", "train.recompute=true"
    assert_same_run(train(tmp_path / "split", *run, *last), train(tmp_path / "one", *run))


def test_an_exact_run_has_the_same_bits_under_tp(tmp_path):
    run = (*DEEPSEEK, "train.exact=true", "precision=bf16", "train.steps=3", "model.bias=true")
    assert train(tmp_path / "split", *run, *SEQUENCE_PARALLEL) == train(tmp_path / "one", *run)


def test_adapters_with_dropout_train_under_tp_and_go_to_peft_and_back(tmp_path):
    base = layerwise.save_random("deepseek", tmp_path / "base")
    run = (f"model.pretrained={base}", "model.layers=3", "train.steps=3", "optim.lr=0.02")
    run += ("model.lora.rank=2", "model.lora.dropout=0.3")
    expected = train(tmp_path / "one", *run)
    assert_same_run(train(tmp_path / "split", *run, *SEQUENCE_PARALLEL), expected)

    load, tokens = f"checkpoint.load={tmp_path / 'split'}", torch.arange(32).view(2, 16)
    adapter = export(tmp_path / "adapter", load, "export.format=peft")
    in_peft = peft.PeftModel.from_pretrained(theirs.load(base), adapter)(tokens).logits
    assert (theirs.load(base)(tokens).logits - in_peft).abs().max() > 0.1
    merged = theirs.load(export(tmp_path / "merged", load))(tokens).logits
    for found in (merged, api.load(adapter, ["device=cpu"]).model(tokens)):
        torch.testing.assert_close(found, in_peft, rtol=1e-4, atol=1e-4)


@pytest.mark.fast
@pytest.mark.parametrize("margin", [1e-5, 0.1])
def test_verify_measures_a_flip_between_groups_by_the_groups_own_margin(margin):
    """Their best experts are 0.15 apart, however closely the groups tie."""
    config = tiny_config(*DEEPSEEK, "model.moe.top_groups=1", "model.moe.top_k=1")
    batch, choices = Batch({"sample_ids": torch.arange(1)}), {}

    def route(watch, lead):
        router = (model := get_model(config, Mesh(config.parallel))).layers()["blocks.1"].mlp.router
        router.bias[:4] = torch.tensor([0.4 + lead, 0, 0.15, 0.25 - 1e-6])
        return watch(model, choices), router(torch.zeros(1, 1, 32), batch)[1].item()

    assert route(record_choices, -0.01)[1] == 3
    follower, chosen = route(Follower, margin)
    assert chosen == 3
    assert follower.flips().widest == pytest.approx(margin, abs=2e-6)


def test_verify_passes_in_half_precision(tmp_path, capfd):
    layout = "precision=bf16", "parallel.tp=2", "model.init_std=0.3"
    assert main(tiny("task=verify", f"run_dir={tmp_path}/run", *DEEPSEEK, *layout)) == 0
    assert f"of {2 * 3 * 12 * 16} choices" in "".join(capfd.readouterr())  # groups and experts
