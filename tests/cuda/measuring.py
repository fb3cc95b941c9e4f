"""Measurements through `torch.cuda`, which real and emulated GPUs both answer."""

import warnings

import torch


def host_syncs(work):
    """Where `work()` made the host wait for the GPU."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [w for w in caught if "called a synchronizing CUDA operation" in str(w.message)]
    return [f"{warning.filename}:{warning.lineno}" for warning in syncs]
