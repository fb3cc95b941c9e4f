"""`train.skip_spikes`."""

import numpy as np
import pytest
import torch.nn.functional as F

from runner.train.skipping import MAX_IN_A_ROW, SpikeDetector
from tests.support import assert_same_run, train


class Samples:
    """One sample of step 15 weighs 30 times as much. With dp=2, only the second rank sees it."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        tokens = np.random.default_rng(index).integers(200, size=17)
        weight = np.float32(30 if index == 29 else 1)
        return {"tokens": tokens[:-1], "labels": tokens[1:], "weight": weight}


def provider(config, tokenizer, counts):
    return Samples(), None, None


def weighted_loss(logits, batch):
    losses = F.cross_entropy(logits.transpose(1, 2), batch.labels, reduction="none")
    return (losses.sum(1) * batch.fields["weight"]).sum()


RUN = (
    *(f"data.provider={__file__}:provider", f"model.loss={__file__}:weighted_loss"),
    *("train.global_batch=2", "train.steps=17", "model.layers=1"),
    *("train.skip_spikes=6", "train.max_skipped=1"),
)


def test_all_ranks_skip_a_spike_also_after_a_resume(tmp_path, capfd):
    rows = train(tmp_path / "one", *RUN)
    assert [row["step"] for row in rows if row["train/skipped"]] == [15]
    said = "".join(capfd.readouterr())
    assert "step 15 is skipped as a spike" in said and "not finite" not in said
    train(tmp_path / "two", *RUN, "train.stop_at=13")
    assert_same_run(train(tmp_path / "two", *RUN, "parallel.dp=2"), rows)
    unguarded = train(tmp_path / "off", *RUN, "train.skip_spikes=null")
    assert unguarded[14]["train/loss"] == rows[14]["train/loss"]
    assert unguarded[15]["train/loss"] != rows[15]["train/loss"]


def test_the_start_of_a_phase_is_no_spike(tmp_path):
    keys = ("model.layers=1", "train.steps=14", "optim.lr=1e-5", "train.skip_spikes=3")
    rows = train(tmp_path, *keys, "train.global_batch=96", "data.phases=[{at:0.8,global_batch:1}]")
    *earlier, first, _ = (row["train/grad_norm"] for row in rows)
    assert first > np.mean(earlier) + 3 * np.std(earlier, ddof=1)
    assert not any(row["train/skipped"] for row in rows)


@pytest.mark.fast
def test_the_threshold_is_in_standard_deviations_and_a_lasting_rise_is_accepted():
    detector, norms = SpikeDetector(), np.random.default_rng(0).normal(1, 0.1, 50).tolist()
    assert not any(detector.is_spike(2.0, norm, 6) for norm in norms)
    limit = np.mean(norms) + 6 * np.std(norms, ddof=1)
    assert detector.is_spike(2.0, limit * 1.001, 6)
    assert not detector.is_spike(2.0, limit * 0.999, 6)
    verdicts = [detector.is_spike(3.0, 1.0, 6) for _ in range(20)]
    assert verdicts == [True] * MAX_IN_A_ROW + [False] * (20 - MAX_IN_A_ROW)
