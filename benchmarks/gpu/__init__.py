"""Qualifying a GPU machine. docs/qualifying.md describes the command and its results."""
