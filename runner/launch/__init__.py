"""Starting a function on every rank of a layout: `ranks.run_on_ranks(work, config)`.

The processes come from `local.py`, from torchrun, or from srun (`slurm/`). Each becomes a rank in
`init_distributed.py`. Only that, `rendezvous.py` and `liveness.py` import torch.
"""
