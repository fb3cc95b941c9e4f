"""Arithmetic whose best implementation depends on the device."""
