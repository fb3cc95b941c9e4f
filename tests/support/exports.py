"""Exporting a model, and comparing its tensors."""

import torch
from safetensors.torch import load_file

from runner.__main__ import main
from runner.tokenizers.repository import open_repository
from runner.weights.sources.pretrained import weight_files


def export(out, *overrides):
    assert main(["task=export", f"export.out={out}", *overrides]) == 0
    return out


def tensors_in(source):
    files = weight_files(open_repository(str(source)))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_bit_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
