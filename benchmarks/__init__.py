"""Measurements. Each module runs as `python -m benchmarks.<name>`, on a quiet machine."""
