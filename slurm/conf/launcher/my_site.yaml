# A site's own preset. Copy it, fill in your cluster's names, and pick it:
#   python -m runner --config-dir slurm/conf +exp=gpt_tp2_pp2 launcher=my_site
# As it stands it fits the cluster that slurm/cluster.sh starts.
name: slurm
partition: main
account: null
qos: null
gpus_per_node: 2
cpus_per_task: 4
mem_gb: 32
time_min: 240
max_parallel: 8
prepare_partition: main
prepare_cpus: 16
setup:
  - export NCCL_DEBUG=WARN
  # - module load cuda
sbatch:
  mail-type: FAIL
