"""Imported models compute what `transformers` computes, on any layout."""

import numpy as np
import pytest
import torch

from runner.weights.exporting import as_transformers_has_them
from tests.support import assemble, on_ranks, theirs
from tests.support.jobs import gradients, logits, pretrained_job
from tests.support.theirs import uneven_samples


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gpt2", "parallel.tp=2 parallel.pp=2"),
        ("gpt2_untied", "parallel.dp=2 ddp.name=fsdp"),
        ("llama", ""),
        ("llama_3", "parallel.tp=2 parallel.pp=2 parallel.sequence_parallel=true"),
        ("llama_biased", "parallel.tp=2 train.recompute=true"),
        ("mixtral", ""),
        ("mixtral", "parallel.tp=2 parallel.dp=2 parallel.ep=2 parallel.sequence_parallel=true"),
        ("t5", ""),
        ("t5", "parallel.pp=4 parallel.split_rank=2"),
        (
            "t5",
            "parallel.tp=2 parallel.pp=2 parallel.virtual_stages=2 parallel.sequence_parallel=true",
        ),
        ("flan", "parallel.pp=2 parallel.dp=2 ddp.name=fsdp train.recompute=true"),
    ],
)
def test_loss_and_gradients_of_small_random_models(kind, layout, tmp_path):
    # T5 has attention's 1/sqrt(head) in its initial queries. Without it the softmax saturates,
    # and rounding puts even transformers' own fp32 gradients outside the tolerance.
    source = theirs.save_random(kind, tmp_path / "model", 6**-0.5, max_shard_size="40KB")
    job = pretrained_job(
        source,
        "train.global_batch=4",
        "train.micro_batch=1",
        "model.moe.balance_weight=0",
        *layout.split(),
    )
    samples = uneven_samples(job.config.model.encoder_decoder)
    found, parts = zip(*on_ranks(gradients, job.config, job, samples), strict=True)

    # In float64, so that the tolerance is for our rounding alone.
    model = theirs.load(source, experts_implementation="eager").double()
    loss = theirs.mean_loss(model, samples)
    loss.backward()
    expected = theirs.saved_gradients(model, tmp_path / "gradients")
    ours = dict(as_transformers_has_them(job.config.model, assemble(parts).items()))
    assert found[0].loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("distilbert/distilgpt2", "parallel.tp=2 parallel.pp=2"),
        ("HuggingFaceTB/SmolLM2-135M", "parallel.tp=3 parallel.pp=2"),
        ("google-t5/t5-small", "parallel.tp=2 parallel.pp=2 parallel.split_rank=1"),
    ],
)
def test_logits_of_hub_models(name, split, from_hub):
    jobs = [pretrained_job(from_hub(name), *layout.split()) for layout in ("", split)]
    text = "The layout is not a hyperparameter: any checkpoint continues on any number of machines."
    tokens = np.array([jobs[0].tokenizer.encode(text)])
    fields, inputs = {"tokens": tokens}, {"input_ids": torch.tensor(tokens)}
    if jobs[0].config.model.encoder_decoder:
        fields["decoder_tokens"] = np.array([[0, *tokens[0, :10]]])
        inputs["decoder_input_ids"] = torch.tensor(fields["decoder_tokens"])
    with torch.no_grad():
        expected = theirs.load(name)(**inputs).logits.numpy()
    for job in jobs:
        (found,) = (x for x in on_ranks(logits, job.config, job, fields) if x is not None)
        print(f"{name} on {job.config.parallel.world_size}: {abs(found - expected).max():.1e}")
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
