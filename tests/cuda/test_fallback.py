"""Models that run their own class of `transformers`, on GPUs."""

import pytest

from tests.support import any_architecture as plain
from tests.support import metrics
from tests.support.runs import GPU_TOLERANCE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model_type", "precision", "overrides"),
    [("gemma2", "fp32", ()), ("llama4_text", "bf16", ("train.recompute=true",))],
)
def test_it_trains_as_in_plain_pytorch(machine, tmp_path, model_type, precision, overrides):
    folder = plain.save_tiny_model(model_type, tmp_path / "model")
    command = [*plain.overrides(folder), *overrides, "device=cuda", f"precision={precision}"]
    status, output = machine.run(*command, f"run_dir={tmp_path / 'run'}")
    assert status == 0 and "padded row" not in output, output
    losses = [loss for loss, _ in plain.train_plainly(plain.load(folder))]
    found = [row["train/loss"] for row in metrics(tmp_path / "run")]
    assert found == pytest.approx(losses, rel=GPU_TOLERANCE[precision])
