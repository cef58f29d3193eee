#!/bin/bash
# Runs a program as the workers of a Sparsewire job, with a server on every node.
#
#   sbatch job.sbatch                      check the cluster
#   sbatch job.sbatch python train.py      train
#
#SBATCH --job-name=sparsewire
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=00:30:00
set -euo pipefail

(($#)) || set -- sparsewire doctor --job

# Servers listen beyond loopback, and let in only those who know this.
SPARSEWIRE_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export SPARSEWIRE_TOKEN

# Some versions of srun do not inherit --cpus-per-task. --propagate=NONE keeps the login node's
# memlock limit, which is often small, from replacing the compute node's.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --propagate=NONE \
    sparsewire launch --servers 1 --workers "${WORKERS_PER_NODE:-2}" -- "$@"
