"""Records for DPO and GRPO, and running their steps on ranks."""

import random

import torch

from runner.job.build import start_trainer
from runner.train.data import TrainingData
from tests.support import ROOT, USER_CODE, assemble, on_ranks, pieces, tiny
from tests.support.corpora import json_lines, write
from tests.support.jobs import job_of

OWN = USER_CODE / "objectives.py"
SIMPO = f"objective.provider={ROOT}/examples/simpo.py:SimPO"
REWARD = f"objective.reward={OWN}:vowels"


def write_pairs(path, count=40):
    rng = random.Random(0)

    def text(shortest, longest):
        return "".join(rng.choices("etaoinshr", k=rng.randint(shortest, longest)))

    records = [
        {"prompt": text(1, 6), "chosen": text(0, 8), "rejected": text(1, 8), "answer": "e"}
        for _ in range(count)
    ]
    return write(path, json_lines(records)), records


def second_step(*overrides):
    """The weights before the first step, and the weights, samples and results of the second."""
    groups = ("model", "objective", "ddp", "precision")
    pairs = (item.split("=", 1) for item in tiny("task=verify", "eval.every=100", *overrides))
    job = job_of(*(f"{key}.name={v}" if key in groups else f"{key}={v}" for key, v in pairs))
    ranks = on_ranks(_second_step, job.config, job)
    found = {
        kind: {name: x.double() for name, x in assemble(rank[kind] for rank in ranks).items()}
        for kind in ("start", "weights", "gradients")
    }
    shares = dict(sorted({rank["dp"]: rank["samples"] for rank in ranks}.items())).values()
    found["samples"] = {
        name: torch.cat([torch.tensor(share[name]) for share in shares])
        for name in ranks[0]["samples"]
    }
    assert all(rank["figures"] == ranks[0]["figures"] for rank in ranks)
    return found | {"figures": ranks[0]["figures"]}


def _second_step(mesh, config, job):
    data, trainer = TrainingData(config, job.data), start_trainer(job, mesh)
    data.start(trainer.progress, mesh)
    model = trainer.model
    start = pieces(model.shards)
    trainer.update(trainer.backward(trainer.next_batch(data.train)))
    step = trainer.backward(samples := trainer.next_batch(data.train))
    logged = {k.removeprefix("train/"): v for k, v in step.statistics.items() if "perf/" not in k}
    return {
        "start": start,
        "weights": pieces(model.shards),
        "gradients": pieces(model.trainable, lambda shard: shard.grad * step.unscale),
        "dp": mesh.dp.rank,
        "samples": dict(samples),
        "figures": {"loss": step.loss, **logged},
    }
