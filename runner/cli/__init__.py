"""From a command line to validated runs, which it starts here or submits to Slurm."""
