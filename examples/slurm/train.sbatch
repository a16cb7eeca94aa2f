#!/bin/bash
# Trains a job on two nodes, and goes on after a time limit or a preemption:
#
#   sbatch examples/slurm/train.sbatch JOB OUT [FLAGS...]
#
# `sortie` must be in PATH, and all nodes should share JOB and OUT. dp is what the tasks leave.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Not --gpus-per-task, which hides the GPUs that NCCL must reach. Without GPUs, delete this line.
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The tasks get this two minutes before the limit. That must cover a step and a save.
#SBATCH --signal=USR1@120
set -euo pipefail

job=${1:?usage: sbatch train.sbatch JOB OUT [FLAGS...]}
out=${2:?usage: sbatch train.sbatch JOB OUT [FLAGS...]}
shift 2

# srun passes it on in the environment, which other users cannot read.
SORTIE_TOKEN=$(head -c 32 /dev/urandom | base64)
export SORTIE_TOKEN

# --resume starts afresh if there is no checkpoint yet.
status=0
srun --export=ALL --gpu-bind=none \
  sortie carrier "$job" --out "$out" --resume --checkpoint-every 500 "$@" || status=$?

# 75: it was asked to stop, and has saved.
if ((status == 75)); then exec scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
