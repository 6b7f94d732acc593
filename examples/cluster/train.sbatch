#!/bin/bash
# One launcher on each node, so that a failed rank is restarted inside the allocation.
# Submit it from a folder that all nodes share:  sbatch train.sbatch train.yaml
#SBATCH --job-name=drover
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
# SIGTERM two minutes before the limit leaves a checkpoint. Submit again to resume.
#SBATCH --signal=TERM@120
set -eu

DROVER_SECRET=$(head -c 32 /dev/urandom | base64)
export DROVER_SECRET
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# With --wait=0, srun lets the other launchers go on when one has ended.
srun --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
	launcher -nnodes "$SLURM_JOB_NUM_NODES" -join "$first:29400" "$@"

# Or one task for each GPU, with no secret to make and no restarts:
#   srun --ntasks-per-node=8 --kill-on-bad-exit=1 launcher worker "$@"
