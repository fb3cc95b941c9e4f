"""Lockstep: Megatron-style language-model training in which the layout is not a hyperparameter."""

from runner.config.family import register_families

__version__ = "0.3.0"

# The config's rules ask a model's family, which lives above them. Every process imports this file.
register_families("runner.models.families")
