"""Each framework on a stream, beside the plain one: unbroken, killed and resumed, and replayed."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import ledger
from tests.conformance.adapters import accelerate, fabric, keras, lightning, transformers
from tests.conformance.job import SIZE, run_job
from tests.conformance.streams import SizedStream, StreamJob, shuffled_by_datasets
from tests.helpers.framework_oracle import rows_of, since

SHARDED, SPLIT = {"dispatch_batches": False}, {"split_batches": True}
# The adapter, the ranks, the step of the checkpoint, and the job's settings.
CASES = {
    "Trainer, dispatched": (transformers, 2, 5, {"max_steps": 9}),
    "Trainer, dispatched, workers": (transformers, 2, 4, {"kind": SizedStream, "workers": 2}),
    "Trainer, by files": (transformers, 2, 4, {"kind": shuffled_by_datasets, "max_steps": 8, "config": SHARDED}),
    "Trainer, 1 rank": (transformers, 1, 8, {"kind": shuffled_by_datasets, "max_steps": 14}),
    "Accelerate, sharded": (accelerate, 2, 5, {"kind": SizedStream, "config": SHARDED}),
    "Accelerate, split, drop_last": (accelerate, 3, 7, {"config": SPLIT, "drop_last": True}),
    "Accelerate, 1 rank, workers": (accelerate, 1, 8, {"workers": 2}),
    "Lightning, workers": (lightning, 2, 4, {"workers": 1}),
    "Lightning, between epochs": (lightning, 1, 6, {}),
    "Lightning, with a length": (lightning, 1, 7, {"kind": SizedStream}),
    "Fabric": (fabric, 2, 4, {"kind": SizedStream}),
    "Keras": (keras, 1, 10, {"workers": 1}),
    "Keras, with a length": (keras, 2, 4, {"kind": SizedStream}),
}  # fmt: skip


def run(launch, adapter, job):
    """What each rank was fed, and its weights."""
    return launch(job.world_size, run_job, adapter.train, job, killed=job.dies_in_step is not None)


def keys_of(path, rank):
    rows = [row for row in rows_of(path) if row["rank"] == rank]
    return [(row["step"], int(key.removeprefix("row "))) for row in rows for key in row["keys"]]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_plain_framework_does_killed_resumed_and_replayed(launch, tmp_path, case):
    adapter, ranks, saved, settings = CASES[case]
    key_of = "id" if settings.get("kind") is shuffled_by_datasets else "index"
    make = partial(StreamJob, world_size=ranks, **{"drop_last": False, "options": {"key_of": key_of}} | settings)
    plain = run(launch, adapter, make(tmp_path / "plain"))
    job = make(tmp_path, recorded=True, save_every=saved)
    run(launch, adapter, replace(job, dies_in_step=saved + 1))
    for early, (fed, _) in zip(job.fed_before_death(), plain, strict=True):
        assert early == fed[: len(early)]
    assert run(launch, adapter, replace(job, resumes=True)) == [(since(fed, saved), weights) for fed, weights in plain]
    assert ledger.open(job.run).verify() == []
    for rank, (fed, _) in enumerate(plain):
        assert keys_of(job.run, rank) == [(one.step, index) for one in fed for index in one.indices]
    assert run(launch, adapter, make(tmp_path / "again", recorded=True, replays=job.run)) == plain


@pytest.mark.parametrize("config", [{}, SHARDED], ids=["dispatched", "sharded"])
def test_the_trainer_goes_on_with_other_ranks(launch, tmp_path, config):
    options = {"key_of": "index", "resume": "adapt"}
    job = StreamJob(tmp_path, 2, False, True, save_every=2, max_steps=3, options=options, config=config)
    run(launch, transformers, replace(job, dies_in_step=2))
    job = replace(job, world_size=3, resumes=True)
    fed = [fed for fed, _ in launch(3, adapting, job)]
    rows = rows_of(job.run)
    keys = [int(key) for row in rows for key in row["keys"][: len(row["keys"]) - row["padding"]]]
    if config:  # Accelerate fills up the last batches inside the dataset, from the first of the 13 that were left
        assert sorted(keys[:SIZE]) == list(range(SIZE))
        assert keys[SIZE:] == keys[24:29]
        return
    assert sorted(keys) == list(range(SIZE))
    assert [row["padding"] for row in rows[-3:]] == [0, 0, 2]
    for rank in 0, 2:
        with ledger.replay(job.loader(), job.run, start=2, ranks=rank) as loader, torch.random.fork_rng():
            assert [batch["index"].tolist() for batch in loader.forever()] == [one.indices for one in fed[rank]]


def adapting(rank, job):
    with pytest.warns(ledger.LedgerWarning, match="without the 24 keys"):
        return run_job(rank, transformers.train, job)
