"""State to and from disk. Only `tensors`, `saving` and `loading` import torch."""
