"""The fallback: any causal model of `transformers` that no built-in family reproduces.

The model's own `forward` runs as the middle one of three layers. Around it, and inside it, Lockstep
takes over what has to know of ranks, buckets and precision:

    configs.py    its config.json, which `model.transformers` keeps for checkpoints
    building.py   its class on the meta device, its blocks, and the names of its tensors
    parallel.py   our linear layers in place of its own, split as its tp plan says
    stand_ins.py  our tables in place of its embedding and its output projection
    layers.py     the three layers
    cache.py      our decoding cache, in the form that it expects

`pipeline/own_forward.py` hooks FSDP and recomputation onto its blocks, `weights/fallback.py` reads
and writes its files, and `job/fallback_check.py` tests it before the first step.
"""
