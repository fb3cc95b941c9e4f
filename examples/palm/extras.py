"""A user's own attention, loss, optimizer and data. Each works with any model."""

import numpy as np
import torch
import torch.nn.functional as F

from runner import api


class NormedAttention(api.RotaryAttention):
    """model.attention=extras.py:NormedAttention"""

    def prepare(self, query, key, batch):
        query, key = (F.rms_norm(x.float(), x.shape[-1:]).to(x.dtype) for x in (query, key))
        return super().prepare(query, key, batch)


def z_loss(logits, batch):
    """model.loss=extras.py:z_loss"""
    valid = batch.labels != api.IGNORE
    entropy = F.cross_entropy(logits[valid], batch.labels[valid], reduction="sum")
    return entropy + 1e-4 * logits[valid].logsumexp(-1).square().sum()


def nadam(groups, config):
    """optim.name=extras.py:nadam"""
    return torch.optim.NAdam(groups, config.lr, config.betas, decoupled_weight_decay=True)


class Spectral(torch.optim.SGD):
    """optim.name=extras.py:Spectral"""

    def __init__(self, groups, config, whole_matrices):
        super().__init__(groups, config.lr)
        self.matrices = whole_matrices

    def step(self):
        def normalize(grads):  # [matrices, rows, columns]
            norms = torch.linalg.matrix_norm(grads.float(), 2, keepdim=True)
            return grads / norms.clamp(min=1e-12)

        self.matrices.map_(normalize, [weight.grad for weight in self.matrices.parameters])
        super().step()


class Sums:
    """Sample i is a run of sums such as `12+7=19;`, which depends on i alone."""

    def __init__(self, tokenizer, length, count, seed):
        self.tokenizer, self.length, self.count, self.seed = tokenizer, length, count, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pairs = np.random.default_rng([self.seed, index]).integers(100, size=(self.length, 2))
        ids = self.tokenizer.encode("".join(f"{a}+{b}={a + b};" for a, b in pairs))
        return {"tokens": ids[: self.length], "labels": ids[1 : self.length + 1]}


def sums(config, tokenizer, counts):
    """data.provider=extras.py:sums"""
    length = config.data.seq_len
    return Sums(tokenizer, length, counts.train, 0), Sums(tokenizer, length, 1000, 1), None
