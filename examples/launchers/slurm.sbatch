#!/bin/bash
# Checks the links between the job's tasks, then runs your program once per task:
#
#   sbatch examples/launchers/slurm.sbatch train.py [args ...]
#
# Activate the Python that has gradwire first, and change the size with sbatch's own options. The
# program needs only rpc.init_rpc("worker{rank}"). If the nodes do not share your home folder, also
# export GRADWIRE_KEY.
#
#SBATCH --job-name=gradwire
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00

set -euo pipefail
: "${1:?name the Python program to run}"

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

srun python -m gradwire doctor
# Leave out --kill-on-bad-exit if the program survives the loss of a worker.
srun --cpus-per-task="$OMP_NUM_THREADS" --kill-on-bad-exit=1 python -u "$@"
