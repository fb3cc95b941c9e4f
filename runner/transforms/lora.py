"""`model.lora.*`. The transform lives in `lora/`, whose sources of weights need it too."""

from runner.lora.layers import LORA

TRANSFORM = LORA
