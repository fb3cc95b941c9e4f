"""From a command line to validated runs, which it starts here or submits to Slurm.

compose.py      runs Hydra, with arguments.py, config_files.py, run_dir.py, calc.py and help.py
validation.py   makes a `Request` of Hydra's config
points.py       adds the launcher's defaults; sweep_points.py does so for a whole sweep
run_local.py    runs a task in this process
sweep.py        launches a sweep; submit.py sends it to Slurm, where slurm_rank.py runs it
from_python.py  does the same for `api.run` and `api.load`
"""
