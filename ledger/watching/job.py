"""Which job a watched process is a rank of. It finds that out by itself, and waits for no other rank."""

import os
import socket
import traceback
import uuid
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from ledger.errors import if_possible
from ledger.format.loose import Address
from ledger.order.batches import Shard
from ledger.plans.shards import grouped
from ledger.recording.coordinator import default_store
from ledger.recording.ports import ports_from, reserve
from ledger.recording.waiting import setting

_OF_A_LAUNCH = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
)
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_STORE_SECONDS = 5


class Job(NamedTuple):
    shard: Shard
    """Each process counts as a rank, also if it shares its batches with others."""
    launch: str
    is_grouped: bool
    is_on_one_node: bool


def present_shard() -> Shard:
    if grouped():
        return Shard(dist.get_rank(), dist.get_world_size())
    for names in _RANK_AND_SIZE:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return Shard(int(rank), int(size))
    return Shard(0, 1)


def trainers_step() -> int | None:
    """If a `Trainer` of Transformers is making an optimizer step: its `global_step` after that step."""
    with if_possible():
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__") == "transformers.trainer":
                return int(frame.f_locals["self"].state.global_step) + 1
    return None


def identify(command: str) -> Job:
    shard = present_shard()
    if shard.world_size == 1:
        return Job(shard, uuid.uuid4().hex, grouped(), True)
    sizes = (os.environ.get(name) for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"))
    is_on_one_node = str(shard.world_size) in sizes
    launch = None
    with if_possible():  # some backends have a store that holds nothing
        launch = _agreed_launch(shard.rank) if grouped() or not is_on_one_node else None
    signs = [*map(os.environ.get, _OF_A_LAUNCH), shard.world_size, command * is_on_one_node]
    return Job(shard, launch or xxh3_64_hexdigest(ascii(signs).encode()), grouped(), is_on_one_node)


def _store() -> Any:
    """It is never kept: that would keep its server, with its keys, beyond `destroy_process_group`."""
    if grouped():
        return dist.PrefixStore("ledger/watch", default_store())
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.PrefixStore("ledger/watch", dist.TCPStore(*place, timeout=timedelta(seconds=_STORE_SECONDS)))


def _agreed_launch(rank: int) -> str | None:
    """The first rank to come names it. torchrun's store keeps the name of a launch that it has restarted, and a rank
    knows that one by having joined it before."""
    if (store := _store()) is None:
        return None
    own = uuid.uuid4().hex
    launch: str = store.compare_set("launch", "", own).decode()
    if store.add(f"{launch}/{rank}", 1) > 1:
        launch = store.compare_set("launch", launch, own).decode()
        store.add(f"{launch}/{rank}", 1)
    return launch if len(launch) == len(own) else None


def publish_address(job: Job) -> tuple[Address, socket.socket] | None:
    """On rank 0 of several nodes. The socket keeps the port until this node's agent listens on it."""
    if job.shard.rank or job.is_on_one_node or (store := _store()) is None:
        return None
    holder = reserve(ports_from(int(setting("LEDGER_PORT", 0, 65535))))
    hosts = [os.environ.get("LEDGER_ADDR"), os.environ.get("MASTER_ADDR"), socket.gethostname()]
    address = Address(list(filter(None, hosts)), holder.getsockname()[1], uuid.uuid4().hex)
    with if_possible():
        store.set(f"{job.launch}/address", msgspec.json.encode(address))
    return address, holder


def published_address(job: Job) -> Address | None:
    """None as long as rank 0 has not come that far."""
    with if_possible():  # rank 0 may have ended, or the group
        if (store := _store()) is not None and store.check([key := f"{job.launch}/address"]):
            return msgspec.json.decode(store.get(key), type=Address)
    return None
