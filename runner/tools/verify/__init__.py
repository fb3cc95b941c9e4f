"""Comparing a layout's first steps with those of a single process."""
