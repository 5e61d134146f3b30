"""Rank 0 stopped or gone, a second job, and readers beside a job that runs."""

import errno
import fcntl
import itertools
import os
import signal
import socket
import statistics
import subprocess
import time
import tracemalloc

import pytest
import torch.utils.data

import ledger
from ledger import children
from ledger.recording import coordinator, startup
from ledger.recording.options import OPTIONS
from ledger.recording.recovery import recover
from tests.helpers.fault_jobs import (
    Job,
    be_refused,
    crash,
    die,
    files_in,
    finish,
    journals_in,
    launch,
    note,
    recorded,
    shrink,
    steps,
    together,
    train,
    train_and_crash,
    wait_until,
)
from tests.helpers.troubles import helpers_of, is_running


def signalled(job, name):
    return (job.home / name).exists()


def tell(job, name):
    (job.home / name).touch()


def outlast_rank_0(rank, job, comes_back):
    """Rank 1 journals 1 MB while nothing takes it."""
    patch = pytest.MonkeyPatch()
    patch.setattr(OPTIONS, "send_seconds", 0.005)
    patch.setattr(OPTIONS, "segment_bytes", 1 << 14)
    patch.setattr(OPTIONS, "message_bytes", 1 << 14)
    loader, held = job.record(rank), []
    together()
    if rank == 0:
        tell(job, "started")
    wait_until(lambda: signalled(job, "harmed"))
    if rank == 1:
        tracemalloc.start()
    for _ in range(job.epochs):
        for _ in loader:
            pass
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    if comes_back:
        if rank == 1:
            tell(job, "trained")
        loader.close(timeout=60)
    else:
        with pytest.warns(ledger.LedgerWarning, match=f"rank 0.*{job.directory(1) / 'journal'}.*ledger recover"):
            loader.close(timeout=0.3)
    return held


@pytest.mark.parametrize("fate", ["stopped for a while", "stopped", "killed"])
def test_without_rank_0_the_others_journal_on_in_bounded_memory(tmp_path, fate):
    job = Job(tmp_path, nodes=(0, 1), size=8000, batch_size=500, epochs=32)
    with launch(job, outlast_rank_0, fate == "stopped for a while") as ranks:
        first = ranks.processes[0]
        ranks.wait_for(lambda: signalled(job, "started") or ranks.settled(0))
        (helper,) = helpers_of(first.pid)
        os.kill(first.pid, signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        if fate == "killed":
            ranks.wait_for(lambda: not is_running(helper))
        else:
            os.kill(helper, signal.SIGSTOP)
            ranks.wait_for(lambda: is_stopped(first.pid))
        tell(job, "harmed")
        ranks.wait_for(lambda: signalled(job, "trained") or ranks.settled(1))
        backlog = sum(file.stat().st_size for file in journals_in(job.directory(1)))
        if fate != "killed":
            for pid in first.pid, helper:
                os.kill(pid, signal.SIGKILL if fate == "stopped" else signal.SIGCONT)
        held = ranks.results(may_die=True)[1]
    assert backlog > 1_000_000
    # Not the most: a send that is under way holds its message and, from Python 3.14 on, a file buffer of 128 KB.
    assert statistics.median(held[-9:]) - min(held) < backlog / 4
    if fate == "stopped for a while":
        assert not journals_in(tmp_path)
        assert recorded(job.run) == job.expected()
    else:
        recover(job.run, [job.directory(1)])
        assert recorded(job.run) == [row for row in job.expected() if row["rank"] == 1]


def is_stopped(pid):
    return subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout.startswith(b"T")


def close_without_rank_1(rank, job):
    loader = job.record(rank)
    for _ in steps(rank, job, loader):
        pass
    together()
    if rank == 1:
        wait_until(lambda: signalled(job, "closed"))
        die()
    with pytest.warns(ledger.LedgerWarning, match="rank 1 did not close.*within 0.2 s"):
        loader.close(timeout=0.2)
    tell(job, "closed")


def test_rank_0_seals_at_its_deadline_without_a_rank_that_hangs(tmp_path):
    job = Job(tmp_path, nodes=(0, 1))
    with launch(job, close_without_rank_1) as ranks:
        ranks.results(may_die=True)
    assert not journals_in(job.run)
    recover(job.run, [job.directory(1)])
    assert recorded(job.run, superseded=True) == job.expected()


def load_without_rank_0(rank, job):
    loader = job.record(rank)
    state, batches = loader.state_dict(), iter(loader)
    note(job, loader, next(batches))
    together()
    if rank == 0:
        wait_until(lambda: signalled(job, "loading"))
        die()
    tell(job, "loading")
    pytest.MonkeyPatch().setattr(OPTIONS, "gone_seconds", 0.1)
    with pytest.raises(ledger.LedgerError, match="Rank 0 was lost during the ledger's load_state_dict"):
        loader.load_state_dict(state)
    note(job, loader, next(batches))


def test_a_load_that_loses_rank_0_raises_and_changes_nothing(tmp_path):
    job = Job(tmp_path)
    with launch(job, load_without_rank_0) as ranks:
        ranks.results(may_die=True)
    assert recorded(job.run, rank=1) == job.notes(1) == job.expected()[1:4:2]


def stop(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def start_up_beside_a_stopped_rank_0(rank, job):
    patch = pytest.MonkeyPatch()
    patch.setattr(startup, "check_settings", stop)  # rank 0 has heard all, and answered none
    patch.setattr(coordinator, "_GRACE", 0.2)
    patch.setenv("LEDGER_TIMEOUT", "1" if rank else "60")
    with pytest.raises(ledger.LedgerError, match="Rank 0 of 2 did not come"):
        job.record(rank)


def load_beside_a_stopped_rank_0(rank, job):
    loader = job.record(rank)
    together()
    stop() if rank == 0 else wait_until(lambda: signalled(job, "stopped"))
    pytest.MonkeyPatch().setattr(coordinator, "_GRACE", 0.2)
    loader._session.writer.recording.coordinator.seconds = 0.2  # LEDGER_TIMEOUT had to be long enough for start-up
    with pytest.raises(ledger.LedgerError, match="Rank 0 of 2 did not come"):
        loader.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("call", [start_up_beside_a_stopped_rank_0, load_beside_a_stopped_rank_0])
def test_a_call_that_waits_for_a_stopped_rank_0_ends_at_its_deadline(tmp_path, call):
    job = Job(tmp_path)
    with launch(job, call) as ranks:
        ranks.wait_for(lambda: is_stopped(ranks.processes[0].pid) or ranks.settled(1))
        tell(job, "stopped")
        ranks.wait_for(lambda: ranks.settled(1))
        ranks.kill()
        ranks.results(may_die=True)


def pause_in_the_middle(rank, job):
    with job.record(rank) as loader:
        for current in steps(rank, job, loader):
            if current.step == 3:
                tell(job, "paused")
                wait_until(lambda: signalled(job, "go on"))


def test_a_second_job_and_a_recovery_are_refused_while_a_job_runs(tmp_path):
    job = Job(tmp_path, nodes=(0,))
    with launch(job, pause_in_the_middle) as ranks:
        ranks.wait_for(lambda: signalled(job, "paused") or ranks.settled(0))
        before = files_in(job.run)
        with launch(job.next(nodes=(0, 0)), be_refused, f"{job.run} is in use by another job") as second:
            with pytest.raises(ledger.LedgerError, match="is in use by another job"):
                recover(job.run)
            second.results()
        assert files_in(job.run) == before
        tell(job, "go on")
        ranks.results()
    assert recorded(job.run, superseded=True) == job.expected()


class Stuck(torch.utils.data.Dataset):
    """Its worker never looks whether the trainer is still there."""

    def __init__(self, job):
        self.job = job

    def __len__(self):
        return self.job.size

    def __getitem__(self, index):
        tell(self.job, f"worker-{os.getpid()}")
        time.sleep(120)


def wait_for_a_stuck_worker(rank, job):
    next(iter(ledger.record(torch.utils.data.DataLoader(Stuck(job), num_workers=1), job.run)))


def test_the_worker_of_a_killed_job_holds_no_lock(tmp_path):
    job = Job(tmp_path, nodes=(0,))
    with launch(job, wait_for_a_stuck_worker) as ranks:
        ranks.wait_for(lambda: list(tmp_path.glob("worker-*")) or ranks.settled(0))
        ranks.kill()
    (worker,) = (int(path.name.removeprefix("worker-")) for path in tmp_path.glob("worker-*"))
    try:
        finish(job.next())
    finally:
        os.kill(worker, signal.SIGKILL)  # raises if it did not live through the second job
    assert recorded(job.run) == job.expected()


def with_failing_locks(rank, job, code, function, *args):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    fcntl.flock = refuse
    # The helper is on the same file system.
    in_helper = f"import fcntl\ndef refuse(*_): raise OSError({code}, 'no locks')\nfcntl.flock = refuse\n"
    children._PROGRAM = in_helper + children._PROGRAM
    function(rank, job, *args)


def crash_without_locks(rank, job, last_step):
    with_failing_locks(rank, job, errno.ENOSYS, train_and_crash, last_step)


def test_without_flock_a_killed_job_on_this_host_is_in_nobodys_way(tmp_path):
    job = Job(tmp_path)
    crash(job, 7, crash_without_locks)
    finish(job.next(), with_failing_locks, errno.ENOSYS, train)
    assert recorded(job.run) == job.expected()


def test_a_lock_that_fails_is_an_error(tmp_path):
    job = Job(tmp_path)
    finish(job, with_failing_locks, errno.ENOLCK, be_refused, f"{job.run}.*{os.strerror(errno.ENOLCK)}")


def train_on_a_chosen_port(rank, job, taken):
    os.environ |= {"LEDGER_PORT": str(taken)}
    with job.record(rank) as loader:
        list(steps(rank, job, loader))
        return loader._session.writer.recording.coordinator.endpoint[:2]


def test_rank_0_takes_the_next_free_port_from_the_chosen_one(tmp_path):
    job = Job(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        taken = busy.getsockname()[1]
        for host, port in finish(job, train_on_a_chosen_port, taken):
            assert host == "127.0.0.1"
            assert taken < port < taken + 16
    assert recorded(job.run) == job.expected()


def train_until_told(rank, job):
    shrink()
    with job.record(rank) as loader:
        for _ in steps(rank, job, loader):
            # At most a few steps for each answer, and enough of them to be moving while it is worked out.
            wait_until(lambda: signalled(job, f"read-{loader.step // 8}"))
            time.sleep(0.002)


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1)], ids=["shared disk", "own disks"])
def test_a_reader_beside_the_job_sees_each_batch_once_and_never_fewer(tmp_path, nodes):
    job = Job(tmp_path, nodes=nodes, epochs=8)
    expected, seen = job.expected(), [0, 0]
    with launch(job, train_until_told) as ranks:
        ranks.wait_for(lambda: job.notes(0) or ranks.settled(0))
        for count in itertools.count():
            tell(job, f"read-{count}")
            over, received = ranks.settled(0), [len(job.notes(rank)) for rank in range(2)]
            rows = recorded(job.run, superseded=True)
            for rank in range(2):
                own = [row for row in rows if row["rank"] == rank]
                assert own == expected[rank::2][: len(own)]
                assert len(own) >= max(seen[rank], received[rank] if nodes[rank] == 0 else 0)
                seen[rank] = len(own)
            assert count % 4 or ledger.open(job.run).verify() == []
            if over:
                break
        ranks.results()
    assert rows == expected
