#!/usr/bin/env bash
# Train on this machine, and restart from the last checkpoint when a rank dies.
#
#   RANKS=2 launch/one_node.sh run_dir=runs/a data=digits
#
# RANKS     ranks to start (default: one per GPU, or 2 without GPUs)
# RESTARTS  how often to restart (default: 3)
set -euo pipefail

ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}

# Restarted ranks otherwise find the dead ranks' addresses in torchrun's store, and fail or hang.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" --max-restarts "${RESTARTS:-3}" \
    -m ledger.train "$@"
