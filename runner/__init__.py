"""Lockstep: Megatron-style language-model training in which the layout is not a hyperparameter."""

__version__ = "0.3.0"
