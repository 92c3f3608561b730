#!/bin/sh
#SBATCH --job-name=byway-check
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=10

# Validates the fabric between a job's nodes. Submit it with `byway` on the PATH.
set -e
# Slurm otherwise passes on the login node's limit on locked memory, which is often low.
srun --mpi=pmi2 --propagate=NONE byway check
srun --mpi=pmi2 --propagate=NONE byway check --pairs
