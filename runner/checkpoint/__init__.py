"""Lockstep's checkpoint format. Only `tensors` and `saving` import torch."""
