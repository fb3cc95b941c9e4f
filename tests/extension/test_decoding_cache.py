"""Mixers with a cache of their own, added in this one file, decode as their whole forward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runner.assembly import get_model
from runner.distributed.mesh import Mesh
from runner.inference.codec import Codec
from runner.inference.completion import Completion
from runner.inference.options import Options
from runner.inference.ranks import with_engine
from runner.job.loaded import WholeModel
from runner.tokenizers.tokenizer import byte_tokenizer
from tests.support import tiny_config

# The length of each prompt, and how many tokens follow it.
REQUESTS = [(1, 3), (9, 30), (2, 12), (37, 5), (4, 70), (5, 2), (11, 25), (3, 9)]


class LatentAttention(nn.Module):
    """Caches a latent of 6 numbers and a shared key of 2 for each position."""

    def __init__(self, config, mesh):
        super().__init__()
        self.down, self.up = nn.Linear(config.hidden, 16), nn.Linear(6, config.hidden)

    def forward(self, x, batch):
        query, latent, shared = self.down(x)[:, None].split([8, 6, 2], -1)
        if batch.cache is not None:
            latent, shared = batch.cache.extend(self, latent, shared)
        key, mask = torch.cat([latent, shared], -1), batch.mask
        mixed = F.scaled_dot_product_attention(query, key, latent, mask, is_causal=mask is None)
        return self.up(mixed[:, 0])


class LinearAttention(nn.Module):
    """A recurrence with two states: a decaying matrix, and the previous token's value."""

    def __init__(self, config, mesh):
        super().__init__()
        self.down, self.up = nn.Linear(config.hidden, 12), nn.Linear(4, config.hidden)

    def forward(self, x, batch):
        lengths = [x.size(1)] * len(x) if batch.cache is None else batch.cache.lengths

        def advance(state):
            memory, previous = state or (x.new_zeros(len(x), 4, 4), x.new_zeros(len(x), 4))
            outputs = []
            for index, token in enumerate(self.down(x).unbind(1)):
                query, key, value = token.chunk(3, -1)
                is_real = torch.tensor([[index < length] for length in lengths])
                updated = 0.9 * memory + key[:, :, None] * (value + previous)[:, None]
                memory = updated.where(is_real[..., None], memory)
                previous = value.where(is_real, previous)
                outputs.append((query[:, None] @ memory)[:, 0])
            return torch.stack(outputs, 1), (memory, previous)

        mixed = advance(None)[0] if batch.cache is None else batch.cache.recur(self, advance)
        return self.up(mixed)


@pytest.mark.parametrize("mixer", ["LatentAttention", "LinearAttention"])
def test_a_cache_follows_rows_that_join_leave_and_are_preempted(mixer, monkeypatch, caplog):
    monkeypatch.setattr("runner.inference.engine.PREFILL_TOKENS", 20)
    monkeypatch.setattr("runner.inference.completion.FIRST_RESERVATION", 4)
    config = tiny_config(
        f"model.attention={__file__}:{mixer}",
        *("model.layers=2", "model.max_positions=80"),
        *("generate.batch_size=3", "generate.cache_tokens=80"),
    )
    model, codec = get_model(config, Mesh(config.parallel)), Codec(byte_tokenizer(), 80)
    preempted, preempt = [], Completion.preempt
    monkeypatch.setattr(Completion, "preempt", lambda self: preempted.append(preempt(self)))
    requests = [
        Completion(codec, list(range(n, 2 * n)), Options(new, min_tokens=new), seed=n)
        for n, new in REQUESTS
    ]
    done = with_engine(
        lambda engine: list(engine.complete(requests)), model, codec, config, pack_weights=False
    )
    assert preempted and "without the cache" not in caplog.text

    whole = WholeModel(model, config.model)
    for completion, (length, new) in zip(done, REQUESTS, strict=True):
        tokens = [score.token for score in completion.scores]
        logprobs = whole([completion.prompt + tokens[:-1]])[0, length - 1 :].log_softmax(1)
        expected = logprobs[range(new), tokens].tolist()
        assert [score.logprob for score in completion.scores] == pytest.approx(expected, abs=1e-5)
