"""Named ranges for the profiler."""

import contextlib

import torch


def span(name: str) -> contextlib.AbstractContextManager[object]:
    """A range that shows in a profile. While no profiler runs, it does nothing."""
    # Private, but `record_function` itself costs microseconds even when nothing is recording.
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(name)
    return contextlib.nullcontext()
