"""Lockstep's checkpoint format. Only `tensors`, `saving` and `loading` import torch."""
