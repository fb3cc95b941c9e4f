# Ranks in an Apptainer (Singularity) image. Copy it, and fill in your site's names:
#   python -m runner --config-dir slurm/conf +exp=llama_8b data.path=corpus launcher=apptainer launcher.dry_run=true
name: slurm
gpus_per_node: 4
cpus_per_task: 16
time_min: 240
# Bind the working folder, run_dir and the caches. The ranks need Slurm's variables, so no --cleanenv.
python: apptainer exec --nv --bind /shared /shared/images/pytorch.sif python
setup:
  - export NCCL_SOCKET_IFNAME=ib0
