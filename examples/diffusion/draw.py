"""Draw four images with the EMA of a trained run: python examples/diffusion/draw.py RUN_DIR"""

import sys
from pathlib import Path

import torch

from runner import api

STEPS, SHADES = 20, " .:+#"

preset = ["--config-dir", str(Path(__file__).parent), "+exp=diffusion"]
model = api.load(sys.argv[1], [*preset, "checkpoint.weights=ema"]).model
x = torch.randn(4, 16, 16, generator=torch.Generator().manual_seed(0))
for step in range(STEPS, 0, -1):  # Euler's method, from noise at time 1 to an image at time 0
    x -= model(x, time=torch.full((4,), step / STEPS)).cpu() / STEPS

# From [image, patch row, patch column, row, column] to rows of pixels, the images side by side.
pixels = x.view(4, 4, 4, 4, 4).permute(1, 3, 0, 2, 4).reshape(16, -1)
for row in ((pixels.clamp(-1, 1) + 1) * 2).round().int().tolist():
    print("".join(SHADES[shade] for shade in row))
