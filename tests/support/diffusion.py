"""A small run of the diffusion transformer in examples/."""

from tests.support import ROOT

FOLDER = ROOT / "examples/diffusion"
PRESET = ["--config-dir", str(FOLDER), "+exp=diffusion"]
SMALL = [*PRESET, "model.layers=2", "model.hidden=32", "device=cpu"]
# The 250 validation samples don't fill their last batch, on any of these layouts.
KEYS = [*SMALL, "train.steps=6", "schedule.warmup_steps=2", "eval.every=3", "eval.batches=null"]
