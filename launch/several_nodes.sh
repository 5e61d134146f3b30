#!/usr/bin/env bash
# Train on several machines, with no shared disk. Run this on each, with its own NODE:
#
#   HEAD=node0 NODES=4 NODE=0 launch/several_nodes.sh run_dir=runs/a
#
# HEAD       address of node 0, which keeps the ledger and the checkpoints unless run_dir is a URL
# NODES      how many nodes; MIN:MAX goes on with fewer when some die
# NODE       this node's number, from 0
# PORT       a free port on node 0 (default: 29400)
# RANKS      ranks on this node (default: one per GPU, or 2 without GPUs)
# RESTARTS   how often to restart (default: 3)
# RDZV_CONF  more of torchrun's --rdzv-conf, such as last_call_timeout=5
# GLOO_SOCKET_IFNAME  the network interface that joins the nodes (default: by the host name, or else by HEAD)
set -euo pipefail

: "${HEAD:?set HEAD to the address of node 0}"
: "${NODES:?set NODES to the number of nodes, or to MIN:MAX}"
: "${NODE:?set NODE to the number of this node, from 0}"
ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or 2)')}

address_of() {
    python -c 'import socket, sys; print(socket.getaddrinfo(sys.argv[1].strip("[]"), None)[0][4][0])' "$1" 2>/dev/null
}

# Whether an address is missing, or of no use to another machine.
is_local() { [[ -z $1 || $1 =~ ^(127(\.[0-9]+){3}|\[?::1\]?|localhost)$ ]]; }

# The interfaces by which the other nodes may reach this one, one on a line.
interfaces() {
    local head source
    head=$(address_of "$HEAD")
    if is_local "$head"; then # as node 0's own name often is on node 0
        ip -oneline address show up scope global
    else
        # By the route's source and not by its device, which on node 0 is the loopback.
        source=$(ip -oneline route get "$head" | sed -n 's/.* src \([^ ]*\).*/\1/p')
        [[ -n $source ]] && ip -oneline address show to "$source"
    fi | awk '$2 != "lo" {print $2}' | sort -u
}

# gloo has the other nodes connect to whatever this node's name resolves to. They would wait on a loopback for ever.
if [[ -z ${GLOO_SOCKET_IFNAME:-} && ${NODES#*:} != 1 ]] && ! is_local "$HEAD" && is_local "$(address_of "$HOSTNAME")"; then
    found=$(interfaces) || true
    if [[ -z $found || $found == *$'\n'* ]]; then
        found=${found:-none}
        echo "error: The name $HOSTNAME gives no address that other nodes can reach, and HEAD=$HEAD does not single" \
            "out a network interface (\`ip\` found: ${found//$'\n'/, }). Set GLOO_SOCKET_IFNAME to the interface" \
            "that joins the nodes, or HEAD to node 0's IP address." >&2
        exit 2
    fi
    export GLOO_SOCKET_IFNAME=$found
    echo "The name $HOSTNAME gives no address that other nodes can reach, so gloo uses $found." >&2
fi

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
