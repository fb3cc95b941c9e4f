"""Every pair of choices, together in some run, against one process."""

import itertools
import random
import re

import pytest
import torch

from tests.support import assert_same_run, last_checkpoint, saved_tensors, train

CHOICES = {
    "layout": [
        "parallel.dp=3",
        "parallel.tp=2 parallel.dp=2",
        "parallel.pp=2 parallel.dp=2",
        "parallel.tp=2 parallel.pp=2",
        "parallel.tp=2 parallel.pp=2 parallel.dp=2",
        "parallel.cp=3",
        "parallel.cp=2 parallel.tp=2 parallel.pp=2",
    ],
    "parallel.virtual_stages": [1, 2],
    "parallel.sequence_parallel": ["false", "true"],
    "ddp": ["torch", "local", "fsdp"],
    "optim.zero": ["false", "true"],
    "precision": ["fp32", "bf16", "fp16"],
    "clip.norm_type": [2, 3, "inf"],
    "ema.decay": ["null", 0.8],
    "train.freeze": ["[]", "[embedding.*,blocks.0.*,blocks.1.*]", "[*.bias,head.norm.*]"],
    "train.recompute": ["false", "true"],
}
# What the reference shares with a case. All the rest must make no difference.
MATHS = ("precision", "clip.norm_type", "ema.decay", "train.freeze")
RUN = (
    "train.steps=4",
    "train.micro_batch=2",
    "train.global_batch=14",
    "train.rampup=[12,2,24]",  # two steps that dp=2 and dp=3 share evenly, and two that they don't
    "model.dropout=0.1",
    "clip.max_norm=0.05",
    "eval.every=2",
)
# In half precision, one unit in the format's last place.
TOLERANCE = {"fp32": 1e-4, "bf16": 2**-7, "fp16": 2**-10}


def pairs_in(case):
    """The pairs that a case really tries: a choice that is trivial at its layout doesn't count."""
    needs = {
        "parallel.virtual_stages": "pp",
        "parallel.sequence_parallel": "tp",
        "ddp": "[dc]p",
        "optim.zero": "[dc]p",
    }
    active = [item for item in case.items() if re.search(needs.get(item[0], ""), case["layout"])]
    return set(itertools.combinations(active, 2))


def pairwise(seed):
    """A greedy cover of all pairs."""
    cases = [dict(zip(CHOICES, row, strict=True)) for row in itertools.product(*CHOICES.values())]
    pool = [(case, pairs_in(case)) for case in random.Random(seed).sample(cases, 1500)]
    missing = set().union(*(pairs for _, pairs in pool))
    while missing:
        case, pairs = max(pool, key=lambda entry: len(entry[1] & missing))
        missing -= pairs
        yield case


CASES = list(pairwise(seed=0))


def overrides(case, names):
    return " ".join(case[k] if k == "layout" else f"{k}={case[k]}" for k in names).split()


@pytest.mark.fast
def test_the_cases_cover_every_pair():
    every = (dict(zip(CHOICES, row, strict=True)) for row in itertools.product(*CHOICES.values()))
    assert set().union(*map(pairs_in, CASES)) == set().union(*map(pairs_in, every))


@pytest.mark.parametrize("number", range(len(CASES)))
def test_case_matches_one_process(number, tmp_path, monkeypatch):
    case = CASES[number]
    print(*overrides(case, CHOICES))
    expected = train(tmp_path / "one", *RUN, *overrides(case, MATHS))
    if number % 3 == 0:  # checks that the ranks' collectives match, as NCCL needs and gloo doesn't
        monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    rows = train(tmp_path / "split", *RUN, *overrides(case, CHOICES))
    assert not any(row["train/skipped"] for row in rows)
    assert_same_run(rows, expected, TOLERANCE[case["precision"]])

    found, wanted = (saved_tensors(last_checkpoint(tmp_path / name)) for name in ("split", "one"))
    assert found.keys() == wanted.keys()
    moments = [key for key in wanted if key.startswith("optimizer/exp_avg/")]
    a, b = (torch.cat([tensors[key].flatten() for key in moments]) for tensors in (found, wanted))
    assert (a - b).norm() <= 2 * TOLERANCE[case["precision"]] * b.norm()
