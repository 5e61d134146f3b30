#!/usr/bin/env bash
# Train on several machines, with no shared disk. Run this on each, with its own NODE:
#
#   HEAD=node0 NODES=4 NODE=0 launch/several_nodes.sh run_dir=runs/a
#
# HEAD       address of node 0, which keeps the ledger and the checkpoints
# NODES      how many nodes; MIN:MAX goes on with fewer when some die
# NODE       this node's number, from 0
# PORT       a free port on node 0 (default: 29400)
# RANKS      ranks on this node (default: one per GPU, or 2 without GPUs)
# RESTARTS   how often to restart (default: 3)
# RDZV_CONF  more of torchrun's --rdzv-conf, such as last_call_timeout=5
set -euo pipefail

: "${HEAD:?set HEAD to the address of node 0}"
: "${NODES:?set NODES to the number of nodes, or to MIN:MAX}"
: "${NODE:?set NODE to the number of this node, from 0}"
ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}

# Rank 0 must come back to the node that has the files. torchrun ranks nodes by sorting their addresses,
# and connects only to the first, so the others go by a name that sorts after any address.
if [[ $NODE == 0 ]]; then
    address=$HEAD is_host=1
else
    address=$(printf '~node%05d' "$NODE") is_host=0
fi

# Restarted ranks otherwise find the dead ranks' addresses in torchrun's store, and fail or hang.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec torchrun --nnodes "$NODES" --nproc-per-node "$ranks" --max-restarts "${RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint "$HEAD:${PORT:-29400}" --rdzv-id ledger \
    --rdzv-conf "is_host=$is_host${RDZV_CONF:+,$RDZV_CONF}" --local-addr "$address" \
    -m ledger.train "$@"
