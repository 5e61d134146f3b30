"""How Accelerate would deal out a loader's batches. The `Trainer` of Transformers leaves that to it."""

from typing import Any, TypeVar, cast

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from ledger.errors import LedgerError
from ledger.loader.framework import Dealing, Ordering, Shard

T = TypeVar("T")


def from_rank_0(value: T) -> T:
    return cast(T, broadcast_object_list([value])[0])


def deepspeed_config(accelerator: Accelerator) -> dict[str, Any]:
    """Empty without DeepSpeed."""
    plugin = accelerator.state.deepspeed_plugin
    return {} if plugin is None else plugin.deepspeed_config


def dealing_of(accelerator: Accelerator, own_draws: bool = False) -> Dealing:
    """Every rank calls this."""
    for setting in "split_batches", "dispatch_batches":
        if getattr(accelerator, setting):
            raise LedgerError(
                f"{setting}=True has Accelerate divide batches among ranks, and the ledger gives each rank its "
                "own. Leave it off, and set the loader's batch size to that of one rank."
            )
    seed = None
    if accelerator.use_seedable_sampler and (seed := accelerator.dataloader_config.data_seed) is None:
        seed = from_rank_0(torch.initial_seed())
    sharing = _processes_to_a_batch(accelerator)
    shard = Shard(accelerator.process_index // sharing, accelerator.num_processes // sharing)
    return Dealing(shard, Ordering(seed, own_draws=own_draws), whole_batches=True, fills=accelerator.even_batches)


def _processes_to_a_batch(accelerator: Accelerator) -> int:
    """Those of one tensor-parallel or context-parallel group are neighbours, and get the same batches."""
    if config := deepspeed_config(accelerator):
        return max(1, int(config.get("tensor_parallel", {}).get("autotp_size", 1)))
    parallelism = getattr(accelerator, "parallelism_config", None)  # it came with Accelerate 1.10
    return 1 if parallelism is None else int(parallelism.tp_size * parallelism.cp_size)
