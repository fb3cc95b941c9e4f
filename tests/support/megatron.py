"""Loading a Megatron-LM checkpoint, and editing a copy of one."""

import argparse
import pickle
import re
import shutil
import types

import numpy as np
import torch
import yaml

from runner.cli.validation import validate
from runner.config import keys
from runner.config.schema import Config
from runner.job.prepare import prepare_job
from tests.support import jobs as run
from tests.support import on_ranks
from tests.support.megatron_oracle import LENGTH, TOKENS


def logits(path, *overrides):
    overrides = [f"checkpoint.load={path}", "data.tokenizer=byte", "device=cpu", *overrides]
    changes = {key: yaml.safe_load(value) for key, value in (o.split("=", 1) for o in overrides)}
    config = keys.replace(Config(), {"task": "generate", "generate.prompt": ""} | changes)
    job = prepare_job(validate(config.model_dump(), overrides))
    assert job.config.data.seq_len == LENGTH
    ranks = on_ranks(run.logits, job.config, job, {"tokens": TOKENS})
    return next(found for found in ranks if found is not None)


def assert_gives_logits_of(case, found):
    expected = np.load(case / "logits.npy")
    assert expected.std() > 1
    np.testing.assert_allclose(found, expected[..., : found.shape[-1]], atol=5e-5, rtol=0)


class WithoutMegatron(pickle.Unpickler):
    """Importing megatron-core for the sake of one enum would take seconds."""

    def find_class(self, module, name):
        return str if module.startswith("megatron") else super().find_class(module, name)


def edited(case, folder, edit=None, zipped=True, **args):
    """A copy of the per-rank files, with other `args`, and `edit` applied to each file's dict."""
    shutil.copytree(case / "torch", folder)
    module = types.SimpleNamespace(Unpickler=WithoutMegatron, __name__="pickle")
    for file in folder.glob("*/*/model_optim_rng.pt"):
        state = torch.load(file, pickle_module=module, weights_only=False)
        state["args"] = argparse.Namespace(**vars(state["args"]) | args)
        if edit is not None:
            edit(state)
        torch.save(state, file, _use_new_zipfile_serialization=zipped)
    return folder


def renamed(names):
    """An `edit` that applies these substitutions to the names of the tensors."""

    def edit(state):
        for key in [key for key in state if key.startswith("model")]:
            for pattern, replacement in names.items():
                state[key] = {re.sub(pattern, replacement, n): t for n, t in state[key].items()}

    return edit
