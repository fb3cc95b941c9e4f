"""How `transformers` spells our families' configs and weights. Nothing here imports torch."""
