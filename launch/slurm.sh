#!/usr/bin/env bash
# Train under Slurm. From the repository's root, with the environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh run_dir=/shared/runs/a
#
# A requeued job may get other nodes, so run_dir belongs on a disk that any of them can reach.
#SBATCH --job-name=ledger
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export HEAD=${hosts%%$'\n'*} NODES=$SLURM_JOB_NUM_NODES PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# USR1 comes two minutes before the time limit: have the trainer save and stop, then queue the job again.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

srun bash -c 'NODE=$SLURM_NODEID exec launch/several_nodes.sh "$@"' ledger "$@" &
status=0
wait $! || status=$?
if ((out_of_time)); then
    wait
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
