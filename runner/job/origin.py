"""Moved to `sources/selection.py`."""

from runner.job.sources.selection import origin_of, source_at, source_of

__all__ = ["origin_of", "source_at", "source_of"]
