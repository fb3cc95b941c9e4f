"""Where a job's weights come from, and how they are exported. `source.py` has the interface.

`readers.py`, `exporting.py` and `megatron/weights.py` import torch, and the rest doesn't.
"""
