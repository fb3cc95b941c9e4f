"""Qualifying a GPU machine. docs/gpus.md describes the command and its results."""
