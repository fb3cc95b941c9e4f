"""What tests share: running the command, reading a run's files, and running code on ranks."""

import functools
import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from runner.__main__ import main
from runner.config import keys
from runner.config.family import family_named
from runner.config.schema import Config
from runner.launch.ranks import run_on_ranks
from runner.tasks import with_task

ROOT = Path(__file__).parents[2]
USER_CODE = Path(__file__).parent / "user_code"

TINY = {
    "model.layers": 4,
    "model.hidden": 32,
    "model.heads": 4,
    "data.seq_len": 16,
    "train.global_batch": 12,
    "train.steps": 6,
    "schedule.warmup_steps": 2,
    "eval.every": 3,
    "eval.batches": 1,
    "device": "cpu",
}


def tiny(*overrides):
    """Overrides for a model that trains in milliseconds. Later ones win."""
    base = dict(TINY)
    if any(item.startswith("train.samples=") for item in overrides):
        del base["train.steps"]
    merged = base | dict(item.split("=", 1) for item in overrides)
    return [f"{key}={value}" for key, value in merged.items()]


def train(run_dir, *overrides):
    """Run the main command on a tiny model, and return its metrics."""
    assert main(tiny(f"run_dir={run_dir}", *overrides)) == 0
    return metrics(run_dir)


def refusal(capfd, *arguments):
    """The message with which a command is refused."""
    capfd.readouterr()
    assert main(arguments) == 2
    message = capfd.readouterr().err
    assert "Traceback" not in message
    return message


def metrics(run_dir):
    """The rows of a run, without the timings."""
    lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows]


def assert_same_run(rows, expected, tolerance=1e-4):
    assert len(rows) == len(expected) > 0
    for row, other in zip(rows, expected, strict=True):
        assert row == pytest.approx(other, rel=tolerance), f"at step {row['step']}"


def saved_tensors(checkpoint):
    """Every tensor of a checkpoint, whole, as PyTorch's own converter reads them."""
    path = Path(checkpoint).parent.parent / f"{Path(checkpoint).name}.pt"
    dcp_to_torch_save(checkpoint, path)
    return torch.load(path)


def last_checkpoint(run_dir):
    return max((Path(run_dir) / "checkpoints").glob("iter_*"))


def tiny_config(*overrides):
    """A config for tests that build a model themselves."""
    pairs = (
        item.split("=", 1)
        for item in tiny(
            "model.vocab_size=257", "model.max_positions=16", "precision=fp32", *overrides
        )
    )
    changes = {
        f"{k}.name" if k in ("model", "ddp", "precision") else k: yaml.safe_load(v)
        for k, v in pairs
    }
    family = family_named(changes.get("model.name", "gpt")).defaults
    config = keys.replace(Config(), keys.flatten(family, "model.") | changes)
    return with_task(config, config.task)


def on_ranks(function, config, *arguments):
    """Call `function(mesh, config, *arguments)` on real ranks, and return each rank's result."""
    return run_on_ranks(functools.partial(_gathered, function, config, arguments), config)


def _gathered(function, config, arguments, mesh):
    return mesh.host.all_gather_object(function(mesh, config, *arguments))


def assemble(ranks):
    """Whole tensors from each rank's list of (name, shape, box, values). Copies must be equal."""
    tensors = {}
    for name, shape, box, values in (piece for pieces in ranks for piece in pieces):
        values = torch.as_tensor(values)
        whole = tensors.setdefault(name, torch.full(shape, math.nan))
        place = tuple(slice(indices.start, indices.stop) for indices in box)
        assert whole[place].isnan().all() or torch.equal(whole[place], values), (
            f"copies of {name} differ"
        )
        whole[place] = values
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    return tensors


def pieces(shards, values=lambda shard: shard.value):
    """A rank's input to `assemble`."""
    return [(s.name, s.placement.shape, s.box, values(s).numpy().copy()) for s in shards]
