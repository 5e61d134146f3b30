"""What a loader that records tells the other ranks and its attempt at start-up."""

from typing import Any

import pyarrow as pa
import torch

from ledger.format.attempts import KeyOf
from ledger.indexed.options import Options
from ledger.indexed.rank_parts import RankParts, part_of
from ledger.order.batches import Shard
from ledger.order.dealing import Shuffling
from ledger.recording.recording import StartupInfo
from ledger.samplers.adapter import PassKey
from ledger.samplers.intent import sampling_of
from ledger.samplers.wrapping import layers, named_shard

_OF_DATASET = "dataset length", "keys fingerprint", "subset", "exclude"


def startup_info(
    options: Options, shard: Shard, shuffling: Shuffling, default_seed: int, accumulate: int, parts: RankParts | None
) -> StartupInfo:
    """Where each rank has an order of its own, it is made again once their `parts` are known."""
    adapter, drawn = options.adapter, options.drawn_keys
    splits_itself, names_shard = adapter.splits_itself(shard), named_shard(adapter.sampler) is not None
    batches = adapter.declared_length(PassKey(0, shard, default_seed, 0, shuffling))
    facts: dict[str, Any] = {
        "dataset_length": adapter.dataset_length,
        "batch_size": adapter.batch_size,
        "drop_last": adapter.drop_last,
        "accumulate": accumulate,
        "seeding": options.seeding,
        "digest": options.digest,
        "keys_fingerprint": options.keys and options.keys.fingerprint,
        "subset": options.subset,
    }
    settings = {name.replace("_", " "): value for name, value in facts.items()} | adapter.settings()
    settings |= {"exclude": options.excluded_hash, "shard=": splits_itself, "ordering": repr(shuffling)}
    if splits_itself and (adapter.split is False or not names_shard):  # each rank may have a dataset of its own
        settings = {name: value for name, value in settings.items() if name not in _OF_DATASET}
    facts |= {
        "sampler": adapter.describe(0) + ", shuffled again by the framework" * (shuffling.reshuffle_seed is not None),
        "rows": options.common_rows(shard),
        "seeds_held": True,
        "notes_loading": True,
        "threads": torch.get_num_threads(),
        "each_once": adapter.each_once and not splits_itself,
        "keys_given": bool(options.keys and options.keys.given),
        "excluded": 0 if parts and parts.exclusions_differ else adapter.excluded.size,
        "key_of": options.key_finder.described if options.key_finder else KeyOf(None) if drawn.function else None,
        "source_of": options.source_finder and options.source_finder.described,
        "numbers_are_keys": options.numbers_are_keys,
        "rows_have_names": options.rows_have_names,
        "sampling": sampling_of(layers(adapter.sampler), options.dataset, 0),
        "parts": parts.lengths if parts else (),
    }
    columns = {"key": options.keys.values} if options.keys else {}
    if parts and parts.datasets_differ:  # the keys go into the rows
        key_of = facts["key_of"] or (options.keys and KeyOf(None))
        facts |= {"dataset_length": max(parts.lengths), "keys_fingerprint": None, "subset": None, "key_of": key_of}
        columns = {}
    if facts["excluded"]:
        columns["index"] = pa.array(adapter.excluded)
    if drawn.excluded:
        columns["excluded_key"] = pa.array(sorted(drawn.excluded), pa.string())
        facts["excluded"] = max(facts["excluded"], len(drawn.excluded))
    return StartupInfo(
        shard=shard,
        settings=settings,
        facts=facts,
        seed=options.seed,
        default_seed=default_seed,
        batches=parts.most_batches if parts else batches,
        trial=options.trial,
        part=part_of(options, shard, batches) if splits_itself else None,
        columns=columns,
    )
