"""Whatever befalls the spool, the uploader or a put, a reader sees no less than before, and no hole."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext

import pytest
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from ledger.buckets.urls import url_in
from ledger.format.bucket_storage import BucketStorage
from ledger.format.writers import Writer
from ledger.recording.lease import Lease
from ledger.recording.options import OPTIONS
from ledger.recording.recovery import recover
from tests.buckets.test_recording import KEYS, answers, in_many_files, plain, take, train, upload_of
from tests.helpers.fault_jobs import wait_until
from tests.helpers.loops import Noisy, told
from tests.helpers.ranks import Ranks, run_ranks
from tests.helpers.stores import hurry
from tests.helpers.troubles import freeze, helpers_of, is_running, signal_all
from tests.helpers.watching import Watcher

UPLOADER = b"ledger.buckets.remote"
SMALL_FILES = {"file_bytes": 3000, "sealed_bytes_per_process": 0, "segment_bytes": 1500}


def on_orders(rank, init, url, environment, folder, options):
    """Trains as many steps as each new file in `orders` says, and then saves."""
    os.environ |= environment | {"LEDGER_SPOOL": str(folder / "its spool")}
    hurry(**options)
    with told(), ledger.record(plain(), url, seed=1, keys=KEYS, local=True) as loader:
        batches = loader.forever()
        for number in range(100):
            wait_until((order := folder / f"order-{number}").exists, 200)
            for _ in range(int(order.read_text())):
                loader.log(loss=next(batches)[:, 1])
                time.sleep(0.005)
            (folder / "draft").write_text(json.dumps(loader.state_dict()))
            (folder / "draft").replace(folder / f"state-{number}")


class Job(Ranks):
    """A job in another process, on another node."""

    def __init__(self, store, url, folder, **options):
        super().__init__(1, on_orders, url, store.environment, folder, options, join=False)
        self._orders, self._home, self.spools = 0, folder, folder / "its spool"

    def train(self, steps):
        (self._home / "new order").write_text(str(steps))
        (self._home / "new order").replace(self._home / f"order-{self._orders}")
        self.wait_for((saved := self._home / f"state-{self._orders}").exists)
        self._orders += 1
        return json.loads(saved.read_text())

    def uploader(self):
        wait_until(lambda: helpers_of(self.processes[0].pid, UPLOADER))
        return helpers_of(self.processes[0].pid, UPLOADER)[0]


def unbroken(run, steps):
    train(run, steps)
    return answers(run)


@pytest.mark.parametrize("options", [{}, SMALL_FILES], ids=["frames", "files"])
def test_a_spool_that_is_removed_as_the_job_dies_takes_nothing_along(store, url, run, tmp_path, options):
    with Watcher(store, url) as reader, Job(store, url, tmp_path, **options) as job:
        job.train(20)
        wait_until(lambda: reader.count("metrics") == 20)
        with store.outage():  # so that the uploader has not sent these yet
            state, uploader = job.train(20), job.uploader()
            time.sleep(1)
            shutil.rmtree(job.spools, ignore_errors=True)
            job.kill()
        wait_until(lambda: not is_running(uploader))
        assert reader.count() >= 20
    if not options:
        train(url, 5, state)
        assert answers(url) == unbroken(run, 45)


def test_a_backlog_is_sent_before_the_next_job_starts(store, url, run, tmp_path):
    with Watcher(store, url), Job(store, url, tmp_path, **SMALL_FILES) as job, ThreadPoolExecutor(1) as pool:
        job.train(3)
        with store.holding(".arrow") as is_held:
            state = job.train(57)
            wait_until(is_held)
            job.kill()
            relaunch = pool.submit(train, url, 5, state, seeding="batch")
            assert not wait([relaunch], 1.5 * OPTIONS.lease_seconds).done
        with told():
            relaunch.result()
    assert answers(url) == unbroken(run, 65)


def test_a_backlog_is_sent_first_after_an_outage_that_outlasts_the_lease(store, url, run, tmp_path, monkeypatch):
    monkeypatch.setattr(OPTIONS, "lease_seconds", 4.0)
    with Watcher(store, url), Job(store, url, tmp_path, lease_seconds=4.0) as job:
        job.train(3)
        with store.outage():
            state = job.train(27)
            job.kill()
            time.sleep(5.5)
        train(url, 5, state)
    assert answers(url) == unbroken(run, 35)


def test_a_run_has_no_hole_while_its_upload_catches_up(store, url, run, tmp_path):
    with Watcher(store, url) as reader, Job(store, url, tmp_path, **SMALL_FILES) as job:
        job.train(3)
        with store.outage():
            for _ in range(4):
                job.train(15)
                time.sleep(0.3)
        for _ in range(3):
            with store.holding(".arrow") as is_held:
                job.train(12)
                wait_until(is_held)
                views = reader.views
                wait_until(lambda: reader.views > views + 1)  # noqa: B023
        wait_until(lambda: reader.count("metrics") == 99)
    assert answers(url) == unbroken(run, 99)


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.parametrize("what", [".entry", ".arrow"])
def test_an_uploader_that_is_killed_within_a_put(store, url, run, tmp_path, what, arrives):
    """The put arrives, if at all, after its successor has gone on."""
    with Watcher(store, url) as reader, Job(store, url, tmp_path, **SMALL_FILES) as job:
        job.train(3)
        with store.holding(what, arrives) as is_held:
            job.train(20)
            wait_until(is_held)
            os.kill(job.uploader(), signal.SIGKILL)
            job.train(20)
            wait_until(lambda: reader.count("metrics") == 43)
        job.train(7)
        wait_until(lambda: reader.count("metrics") == 50)
    assert answers(url) == unbroken(run, 50)


@pytest.mark.parametrize("in_outage", [False, True])
def test_a_spool_that_is_removed_under_a_live_job_loses_nothing(store, url, run, monkeypatch, tmp_path, in_outage):
    """Each segment is open for a few of the uploader's looks, as in a real job."""

    def steps(count):
        for _ in range(count):
            loader.log(loss=next(batches)[:, 1])
            time.sleep(0.05)

    in_many_files(monkeypatch)
    monkeypatch.setattr(OPTIONS, "segment_bytes", 3000)
    state = train(url, 5)[1]
    with Watcher(store, url), told(), ledger.record(plain(), url, seed=1, keys=KEYS) as loader:
        loader.load_state_dict(state)
        batches, spool = loader.forever(), upload_of(loader).spool
        for _ in range(2):
            with store.outage() if in_outage else nullcontext():
                steps(25)
                shutil.rmtree(tmp_path / "spool", ignore_errors=True)
                steps(10)
            assert spool.parent.stat().st_mode & 0o077 == 0
        steps(10)
        loader.load_state_dict(loader.state_dict())
        take(loader, 5)
    assert answers(url) == unbroken(run, 90)


def on_two_nodes(rank, url, environment, spools):
    os.environ |= environment | {"LEDGER_SPOOL": str(spools[rank])}
    hurry(lease_seconds=1.0)
    with (
        told() as said,
        ledger.record(DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy())), url, seed=1) as loader,
    ):
        take(loader, 2)
    return said


def test_a_node_that_was_rank_0_sends_no_journal_that_follows_its_unsent_files(store, url, tmp_path, monkeypatch):
    with Watcher(store, url) as reader:
        with Job(store, url, tmp_path, **SMALL_FILES) as job:
            job.train(3)
            wait_until(lambda: reader.count("metrics") == 3)
            os.kill(job.uploader(), signal.SIGSTOP)
            job.train(40)
            wait_until(lambda: not list(job.spools.glob("*/*/journal/a0-p0-00000000000[0-4]???.journal")))
            job.train(2)
            signal_all(freeze(job.processes[0].pid), signal.SIGKILL)
        said = run_ranks(2, on_two_nodes, url, store.environment, [tmp_path / "new node", job.spools])
        assert any("ledger recover" in message for message in said[1])
        views = reader.views
        wait_until(lambda: reader.count() and reader.views > views + 1)
        recover(url, list(job.spools.glob("*/000000-*")))
    assert len(ledger.open(url, attempt=0).batches()) == 45


def test_a_lease_that_ran_out_gives_way_to_a_job_that_is_starting(url, monkeypatch):
    monkeypatch.setattr(OPTIONS, "lease_seconds", 1.0)
    bucket = BucketStorage(url_in(url))
    paused = Lease.take(bucket, "0" * 16)
    starting = Lease.take(bucket, "1" * 16)
    assert starting.writer > paused.writer == Writer(0, "0" * 16)
    starting.renew()
    monkeypatch.setattr(OPTIONS, "lease_seconds", 1000.0)
    paused._held_at -= 1000
    with pytest.raises(ledger.LedgerError, match="Another job is asking"):
        paused.require()
    starting.require()
    starting.release()  # its start-up has refused it
    paused.require()


def test_a_copy_that_lacks_an_entry_is_refused(store, url, tmp_path):
    with Job(store, url, tmp_path) as job:
        for steps in 1, 2, 3:
            job.train(1)
            wait_until(lambda: len(ledger.open(url).metrics()) == steps)  # noqa: B023
        copy = store.download(url, tmp_path / "copy")
    sorted(copy.glob("writers/*.entry"))[1].unlink()
    with pytest.raises(ledger.LedgerError, match="lacks an object"):
        ledger.open(copy)


def test_a_damaged_entry_is_named_to_a_reader_and_does_not_block_the_next_launch(store, url, run):
    state = train(url, 5)[1]
    *_, entry = sorted(name for name in store.names(url) if name.endswith(".entry"))
    BucketStorage(url_in(url)).put(entry, b"cut short")
    with pytest.raises(ledger.LedgerError, match=f"{entry} is damaged"):
        ledger.open(url)
    with told():
        assert train(url, 5, state)[0] == train(run, 10)[0][5:]
        assert ledger.open(url).batches()["step"].to_pylist()[-5:] == list(range(5, 10))


@pytest.mark.parametrize("notices", [False, True], ids=["killed first", "the uploader notices"])
def test_a_run_that_is_deleted_from_the_bucket_in_mid_job_does_not_block_the_next_launch(
    store, url, run, tmp_path, monkeypatch, notices
):
    def entries():
        return [name for name in store.names(url) if name.endswith(".entry")]

    with Job(store, url, tmp_path, lease_seconds=1.0 if notices else 1000.0) as job:
        job.train(5)
        wait_until(lambda: len(ledger.open(url).metrics()) == 5)
        for name in store.names(url):
            store.delete(f"{url}/{name}")
        state = job.train(5)
        wait_until(lambda: "ledger.json" in store.names(url) if notices else entries())
        signal_all(freeze(job.processes[0].pid), signal.SIGKILL)
    monkeypatch.setattr(OPTIONS, "lease_seconds", 1.0)
    with told():
        assert train(url, 5, state)[0] == train(run, 15)[0][10:]
        assert ledger.open(url).batches()["step"].to_pylist()[-5:] == list(range(10, 15))
    assert len(ledger.open(url).attempts) == 1 + notices


def test_a_put_of_the_job_before_that_arrives_with_the_first_entry_is_kept(store, url, run, tmp_path, monkeypatch):
    with Job(store, url, tmp_path, lease_seconds=1000.0) as job:
        for steps in 5, 6:
            state = job.train(5 if steps == 5 else 1)
            wait_until(lambda: len(ledger.open(url).metrics()) == steps)  # noqa: B023
            if steps == 5:
                earlier = store.names(url)
        signal_all(freeze(job.processes[0].pid), signal.SIGKILL)
    late = store.download(url, tmp_path / "late")
    for name in store.names(url):
        (late / name).unlink() if name in earlier else store.delete(f"{url}/{name}")
    monkeypatch.setattr(OPTIONS, "lease_seconds", 1.0)
    with ThreadPoolExecutor(1) as pool, store.holding(".entry") as is_held:
        relaunch = pool.submit(train, url, 4, state)
        wait_until(is_held)
        store.upload(late, url)
        assert len(ledger.open(url).metrics()) == 6
    relaunch.result()
    assert answers(url) == unbroken(run, 10)
