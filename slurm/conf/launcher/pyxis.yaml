# Ranks in a container, through the pyxis plugin for srun. Copy it, and fill in your site's names:
#   python -m runner --config-dir slurm/conf +exp=llama_8b data.path=corpus launcher=pyxis launcher.dry_run=true
name: slurm
gpus_per_node: 8
cpus_per_task: 12
time_min: 240
python: python  # the image's own, which needs Lockstep's dependencies
srun:
  container-image: /shared/images/pytorch.sqsh
  # The working folder, run_dir and the caches, each at the path that it has outside.
  container-mounts: /shared:/shared
  cpu-bind: cores
setup:
  - export NCCL_SOCKET_IFNAME=ib0
