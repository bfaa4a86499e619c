#!/usr/bin/env bash
#SBATCH --job-name=trl-ext
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
#
# From the folder that holds `recipes/`, with the environment active and `output_dir` on a disk that all machines share:
#   sbatch recipes/accelerate/slurm.sh recipes/accelerate/fsdp2.yaml paper/rl_plus [--field value ...]
#
# Ten minutes before the time limit, SIGTERM makes the run save its last whole step and stop. The same command, whether
# you submit it again or Slurm requeues it, resumes from there.
set -euo pipefail

export LAUNCH_CONFIG=$1
shift
MAIN_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_HOST MAIN_PORT=${MAIN_PORT:-29500}
# How long the launcher lets the processes save before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

# In single quotes, so that each machine reads its own SLURM_NODEID.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch \
  --config_file "$LAUNCH_CONFIG" \
  --num_machines "$SLURM_JOB_NUM_NODES" \
  --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
  --machine_rank "$SLURM_NODEID" \
  --main_process_ip "$MAIN_HOST" \
  --main_process_port "$MAIN_PORT" \
  recipes/train.py "$@"' launch "$1" --resume_from_checkpoint auto "${@:2}"
