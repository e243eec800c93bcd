#!/usr/bin/env bash
# Run a script as a Slurm job. Activate the Python environment first; options to sbatch override those below.
#
#   sbatch launch/slurm.sbatch train.py --epochs 3
#   sbatch --nodes=8 --gpus-per-node=4 launch/slurm.sbatch train.py
#
#SBATCH --job-name=distcomm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
set -euo pipefail

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# MPICH's ranks find each other through PMI-2, Open MPI's through PMIx. `srun --mpi=list` shows what the site has.
if grep --quiet "^Open MPI" <(python -m mpi4py --mpi-lib-version); then
    export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}
else
    export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmi2}
fi

# srun does not inherit --cpus-per-task from sbatch in every Slurm release.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 python "$@"
