"""The norms' values against float64, and what they save for backward."""

import pytest
import torch

from tests.support.kernels import NORMS, check_norm

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_matches_float64_and_saves_only_its_input(name, dtype, compiled):
    check_norm(name, dtype, "cpu", compiled)
