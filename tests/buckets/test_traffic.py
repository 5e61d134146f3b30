"""What a job sends to its bucket, and how many objects a reader then needs."""

import time

import torch
from torch.utils.data import DataLoader

import ledger
from ledger.buckets.urls import url_in
from ledger.format import fixed_view
from ledger.format.bucket_storage import BucketStorage
from ledger.format.entries import Stretch
from ledger.format.frames import METRIC, encode, parse
from ledger.format.segments import HEADER_SIZE
from ledger.recording.bucket_log import BucketLog
from ledger.recording.lease import Lease
from ledger.recording.options import OPTIONS
from tests.helpers.fault_jobs import wait_until
from tests.helpers.stores import bytes_sent, is_write


def test_a_job_sends_at_most_twice_what_it_keeps_and_an_idle_one_only_its_lease(store, url, monkeypatch):
    monkeypatch.setattr(OPTIONS, "file_bytes", 1 << 19)
    monkeypatch.setattr(OPTIONS, "last_moments_seconds", 1000.0)
    plain = DataLoader(range(10**6), 256, shuffle=True, collate_fn=len)
    with store.requests() as in_all, ledger.record(plain, url) as loader:
        for _, size in zip(range(300), loader, strict=False):
            loader.log(loss=torch.rand(size))
            time.sleep(0.01)
        wait_until(lambda: len(ledger.open(url).metrics()) == 300)
        time.sleep(2)  # for a sealing that is under way
        with store.requests() as while_idle:
            time.sleep(1.5)
    assert {".claim" in line for line in while_idle if is_write(line)} == {True}
    assert sum(".entry" in line for line in in_all if is_write(line)) > 5
    assert bytes_sent(in_all) <= 2 * sum(store.sizes(url).values())


def test_a_slow_job_seals_by_the_clock_so_that_its_log_stays_short(store, url, monkeypatch):
    monkeypatch.setattr(OPTIONS, "unsealed_seconds", 0.5)
    with ledger.record(DataLoader(range(1000), 4), url) as loader:
        for _ in zip(range(20), loader, strict=False):
            time.sleep(0.1)
        wait_until(lambda: store.names(f"{url}/batches") and len(store.names(f"{url}/writers")) <= 3)
        assert ledger.open(url).steps


def test_the_names_of_a_long_run_are_not_sent_again_at_each_sealing(store, url):
    bucket, sealings = BucketStorage(url_in(url)), 100
    log = BucketLog(bucket, Lease.take(bucket, "0" * 16))
    stretch = Stretch(0, "0" * 16, 0, parse(encode(METRIC, 0, range(5), bytes(8)), HEADER_SIZE).frames)
    names = [[f"batches/{torch.randint(2**62, ()):x}.arrow" for _ in range(100)] for _ in range(sealings)]
    with store.requests() as made:
        log.append([], {"ledger.json": b"0" * 32}, [], [])
        for new in names:
            log.append(new, {}, [stretch], [])
            log.compact(lambda _: True)
            log.remove_superfluous()
    sizes = store.sizes(f"{url}/writers")
    assert set(fixed_view.by_log(bucket).sizes) == {name for new in names for name in new}
    assert len(sizes) <= 8
    assert bytes_sent(made) < 10 * sum(sizes.values()), "sending all of them each time would take 50 times as much"
