#!/usr/bin/env bash
# Train under Slurm. From the repository's root, with the environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 4:00:00 launch/slurm.sh run_dir=/shared/runs/a
#
# A requeued job may get other nodes, so run_dir belongs in a bucket, or on a disk that any of them can reach.
#SBATCH --job-name=ledger
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export HEAD=${hosts%%$'\n'*} NODES=$SLURM_JOB_NUM_NODES PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Of the 120 s above, the ranks get 100 to save, and the rest is for requeueing. An older torchrun always gives 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-100}

# Asked of the trainer, since `replay` may also come from a file of settings.
settings=$(python -m ledger.train "$@" --cfg job)

# USR1 comes two minutes before the time limit: have the trainer save and stop, then queue the job again.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID.0" || true' USR1

srun bash -c 'NODE=$SLURM_NODEID exec launch/several_nodes.sh "$@"' ledger "$@" &
status=0
wait $! || status=$?
if ((out_of_time)); then # the signal ended the wait, and not the step
    status=0
    wait $! || status=$?
fi

if ((!out_of_time || status == 0)); then
    exit "$status"
elif grep -qx 'replay: null' <<<"$settings"; then
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "error: The replay ran out of time. It is not queued again, since it would start over. Submit it with" \
        "a longer --time, or with start= at the step where it stopped." >&2
    exit "$status"
fi
