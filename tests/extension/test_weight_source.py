"""A source of weights in one new file: `checkpoint.load` finds it, and every task reads it."""

import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from runner.__main__ import main
from runner.weights import sources
from tests.support import last_checkpoint, refusal, saved_tensors, tiny, train

MODEL = ("model.layers=1", "data.tokenizer=byte")
NUMPY_SOURCE = '''"""A folder with a .npy file for each tensor."""
from pathlib import Path

import numpy as np

from runner.weights.source import Weights, WeightSource


class Arrays(Weights):
    def __init__(self, folder):
        self.folder = folder

    def read(self, name, part):
        import torch

        part.fill_from(torch.from_numpy(np.load(self.folder / f"{name}.npy")))


class ArrayFolder(WeightSource):
    @classmethod
    def found_at(cls, key, path):
        return cls(key, path) if any(Path(path).glob("*.npy")) else None

    def settings(self, config):
        positions, hidden = np.load(Path(self.path) / "embedding.positions.npy").shape
        return {"model.hidden": hidden, "model.max_positions": positions}

    def open(self, config, ranks):
        return Arrays(Path(self.path))


SOURCE = ArrayFolder
'''


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, a folder of its weights as arrays, and those weights as PyTorch reads them."""
    run, arrays = tmp_path_factory.mktemp("source") / "run", tmp_path_factory.mktemp("arrays")
    train(run, *MODEL, "train.steps=2")
    saved = saved_tensors(last_checkpoint(run)).items()
    weights = {key.removeprefix("model/"): t for key, t in saved if key.startswith("model/")}
    for name, tensor in weights.items():
        np.save(arrays / f"{name}.npy", tensor.numpy())
    return run, arrays, weights


@pytest.fixture(autouse=True)
def new_file(tmp_path, monkeypatch):
    (tmp_path / "arrays.py").write_text(NUMPY_SOURCE)
    monkeypatch.setattr(sources, "__path__", [*sources.__path__, str(tmp_path)])
    yield
    sys.modules.pop(f"{sources.__name__}.arrays", None)


def test_it_gives_its_settings_and_its_weights(trained, tmp_path, capfd):
    _, arrays, weights = trained
    export = ["task=export", "export.format=safetensors", f"checkpoint.load={arrays}", *MODEL]
    export += ["model.heads=4", f"export.out={tmp_path}/out"]
    assert "has model.hidden=32" in refusal(capfd, *export, "model.hidden=64")
    assert main(export) == 0
    exported = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)


def test_it_needs_a_tokenizer_to_be_named(trained, tmp_path, capfd):
    command = tiny(f"run_dir={tmp_path}/run", "model.layers=1", f"checkpoint.load={trained[1]}")
    assert "has no tokenizer; set data.tokenizer" in refusal(capfd, *command)


@pytest.mark.parametrize("adapters", [[], ["model.lora.rank=2"]], ids=["whole", "as a base"])
def test_training_from_it_equals_training_from_the_checkpoint(trained, adapters, tmp_path):
    run, arrays, _ = trained
    keys = (*MODEL, *adapters, "train.steps=3")
    expected = train(tmp_path / "expected", *keys, f"checkpoint.load={run}")
    train(tmp_path / "new", *keys, f"checkpoint.load={arrays}", "train.stop_at=1")
    assert train(tmp_path / "new", *keys, f"checkpoint.load={arrays}") == expected
