#!/bin/bash
# For those who launch with srun themselves:  sbatch slurm/train.sbatch [key=value ...]
# There must be tp × cp × pp × dp tasks, and the working folder must be one that all nodes share.
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=60
#SBATCH --signal=USR2@300
#SBATCH --requeue
#SBATCH --open-mode=append
# With GPUs, take out one # here. Each task must see all of its node's, so not --gpus-per-task.
##SBATCH --gpus-per-node=2

# When Slurm ends the job, stay until the ranks have saved.
trap : TERM

# The job's id outlasts a requeue, so the same command finds its checkpoints.
srun --kill-on-bad-exit=1 python -m runner +exp=gpt_tp2_pp2 \
    "run_dir=outputs/job_$SLURM_JOB_ID" checkpoint.every_minutes=30 "$@"
status=$?

# 140 is 128 + SIGUSR2: the ranks have saved, after the warning of the time limit.
if ((status == 140)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
