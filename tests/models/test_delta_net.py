"""Qwen3.5 beyond one chunk of tokens, in packed records, in decoding, and with other features."""

import math

import numpy as np
import pytest
import torch

from runner.distributed.initial import LogOfUniform
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import completions
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.build import start_model
from runner.models.huggingface.architecture import MismatchError
from runner.models.huggingface.conversion import fields_of, model_from
from runner.weights.exporting import as_transformers_has_them
from tests.support import (
    adapters,
    assemble,
    assert_same_run,
    on_ranks,
    refusal,
    theirs,
    tiny,
    tiny_config,
    train,
)
from tests.support.exports import export, tensors_in
from tests.support.jobs import gradients, pretrained_job

FROM_SCRATCH = (
    *("model=qwen3_5", "model.layers=2", "model.delta_net.pattern=DF", "model.init_std=0.1"),
    *("model.delta_net.key_heads=2", "data.seq_len=20", "train.steps=3", "train.micro_batch=3"),
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return theirs.save_random("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.mark.fast
def test_packed_records_have_the_loss_and_gradients_of_separate_ones(source, tmp_path):
    lengths = [[1, 2, 13, 24], [35, 3, 2]]
    tokens, labels = np.random.default_rng(0).integers(theirs.VOCABULARY, size=(2, 2, 40))
    documents = np.array([np.repeat(range(len(row)), row) for row in lengths])
    samples = {"tokens": tokens, "labels": labels, "documents": documents}
    job = pretrained_job(source, "data.seq_len=40", "train.global_batch=2")
    ((found, parts),) = on_ranks(gradients, job.config, job, samples | {"sample_ids": np.arange(2)})

    model = theirs.load(source).double()
    records = torch.tensor(tokens).flatten().split([*lengths[0], *lengths[1]])
    logits = torch.cat([model(record[None]).logits[0] for record in records])
    (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(labels).flatten())).backward()
    ours = dict(as_transformers_has_them(job.config.model, assemble([parts]).items()))
    assert found.loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(ours, theirs.saved_gradients(model, tmp_path), rtol=1e-4, atol=2e-6)


@pytest.mark.fast
def test_padded_chunked_and_joining_prompts_get_the_text_of_transformers(source, monkeypatch):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 20)
    prompts = [[5], [*range(40, 46)], [9, 8], [*range(60, 101)], [7] * 25]
    counts = [3, 9, 5, 7, 6]  # so that sequences leave, and others move to their slots
    job = pretrained_job(source, "generate.batch_size=3")
    codec = Codec.of(job.config.model, job.tokenizer)

    def complete(engine):
        options = (Options(count, top_k=1) for count in counts)
        texts = [
            t for p, o in zip(prompts, options, strict=True) for t in completions(codec, [p], o, 0)
        ]
        return [[score.token for score in text.scores] for text in engine.complete(texts)]

    ours = start_model(job, Mesh(job.config.parallel))
    found = with_engine(complete, ours, codec, job.config, pack_weights=False)
    model = theirs.load(source)
    for prompt, count, tokens in zip(prompts, counts, found, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1, :257]
        assert tokens == logits.argmax(-1).tolist()
        assert len(tokens) == count or tokens[-1] == job.tokenizer.eod


def test_a_run_continues_on_another_layout(tmp_path):
    keys = *FROM_SCRATCH, "data.isolate_documents=true", "optim.name=muon", "optim.eps=1e-4"
    first = "parallel.tp=2", "parallel.sequence_parallel=true", "train.recompute=selective"
    train(tmp_path / "split", *keys, *first, "train.stop_at=2")
    rows = train(tmp_path / "split", *keys, "parallel.dp=2", "ddp=fsdp", "train.recompute=true")
    assert_same_run(rows, train(tmp_path / "whole", *keys))


def test_exact_runs_have_equal_bits_with_and_without_tp(tmp_path):
    keys = *FROM_SCRATCH, "train.exact=true", "precision=bf16", "data.isolate_documents=true"
    expected = train(tmp_path / "whole", *keys)
    assert len({row["train/checksum"] for row in expected}) > 1
    assert train(tmp_path / "split", *keys, "parallel.tp=2") == expected


def test_a_model_from_scratch_exports_with_its_default_sizes(tmp_path):
    train(tmp_path / "run", "model=qwen3_5", "model.init_std=0.1", "train.steps=2")
    load = f"checkpoint.load={tmp_path / 'run'}"
    exported = theirs.load(export(tmp_path / "out", load))
    assert exported.config.layer_types == ["linear_attention"] * 3 + ["full_attention"]
    adapters.assert_close(adapters.our_logits(tmp_path / "run"), adapters.logits(exported))

    halved = tensors_in(export(tmp_path / "half", load, "export.dtype=bf16"))
    wide = {name.rpartition(".")[2] for name, t in halved.items() if t.dtype == torch.float32}
    assert wide == {"A_log"}


@pytest.mark.fast
def test_initial_decay_rates_are_uniform_and_the_same_in_any_shard():
    initial, whole, part = LogOfUniform(low=0.01, high=16), torch.empty(4000), torch.empty(7)
    initial.fill(whole, (range(4000),), (4000,), key=1)
    initial.fill(part, (range(50, 57),), (4000,), key=1)
    assert torch.equal(part, whole[50:57])
    assert math.log(0.01) <= whole.min() and whole.max() <= math.log(16)
    assert whole.exp().histc(4, 0, 16).tolist() == pytest.approx([1000] * 4, rel=0.1)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("parallel.cp=2", "needs the state that all earlier tokens have left; try parallel.cp=1"),
        ("model.delta_net.key_heads=3", "must divide model.delta_net.heads=4"),
        ("model.delta_net.key_heads=1 parallel.tp=2", "key_heads=1 doesn't divide by parallel.tp"),
        ("model.window=4 model.window_pattern=SF", "only to the delta nets"),
        ("model=llama model.delta_net.heads=2", "model=qwen3_5"),
    ],
)
def test_refusals_give_the_reason(keys, reason, tmp_path, capfd):
    assert reason in refusal(capfd, *tiny(f"run_dir={tmp_path}", "model=qwen3_5", *keys.split()))


@pytest.mark.fast
@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True},
        {"layer_types": ["sliding_attention"] * 32},
        {"linear_num_key_heads": 0},
        {"model_type": "qwen3_5_moe_text"},
    ],
)
def test_a_config_that_the_family_cant_reproduce_is_refused_by_its_field(fields):
    with pytest.raises(MismatchError, match=next(iter(fields))):
        model_from({"model_type": "qwen3_5_text"} | fields)


@pytest.mark.fast
@pytest.mark.parametrize("key", ["model.window=4", "model.moe.experts=2", "model.bias=true"])
def test_an_export_that_would_lose_a_setting_is_refused(key):
    with pytest.raises(MismatchError, match=key):
        fields_of(tiny_config("model=qwen3_5", key).model)


@pytest.mark.fast
@pytest.mark.parametrize("use_dora", [False, True])
def test_pefts_adapters_load_into_the_parts_of_fused_layers(use_dora, source, tmp_path):
    model = adapters.save_adapter(source, tmp_path, target_modules="all-linear", use_dora=use_dora)
    adapters.assert_close(adapters.our_logits(tmp_path), adapters.logits(model))
