"""Disks that are really full or read-only, and files that were damaged afterwards."""

import ctypes
import os
import re
import resource
import shutil
import subprocess
import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ledger
from ledger.recording.recovery import recover
from tests.helpers.fault_jobs import (
    NOTED,
    Job,
    by_step,
    crash,
    files_in,
    finish,
    journals_in,
    recorded,
    shrink,
    together,
    wait_until,
)


@pytest.fixture(params=["tmpfs", "file size limit"])
def small(request, tmp_path):
    """A job whose first node can run out of space. Mounting needs privileges; the limit works everywhere."""
    job = Job(tmp_path, nodes=(0,), size=1000, epochs=1, has_marks=False)
    job.run.mkdir()
    if request.param != "tmpfs":
        yield job
        return
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", job.run]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True, timeout=60).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield job
    subprocess.run(["umount", "--lazy", job.run], check=True, timeout=60)


@contextmanager
def full(path):
    if os.path.ismount(path):
        with open(path / "ballast", "wb", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(4096))
        yield "No space left on device"
        (path / "ballast").unlink()
    else:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        # Mid-frame in a journal that has a few batches, and less than any other file needs.
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (max((f.stat().st_size + 50 for f in journals_in(path)), default=9), limits[1])
        )
        try:
            yield "File too large"
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def row(loader, batch):
    return {name: getattr(loader.current, name) for name in NOTED} | {"indices": batch}


def take(loader, batches, received, count=None):
    for batch in batches:
        received.append(row(loader, batch))
        if len(received) == count:
            return


def fill_up_in_the_loop(rank, job):
    loader, received = job.record(rank, on_error="raise"), []
    batches = iter(loader)
    take(loader, batches, received, 5)
    with full(job.run) as cause:
        for _ in range(2):
            with pytest.raises(ledger.LedgerError, match=f"{job.run}.*{cause}.*free space"):
                take(loader, batches, received)
        assert recorded(job.run) == received
        assert ledger.open(job.run).verify() == []
        state, so_far = loader.state_dict(), len(received)
    take(loader, batches, received)
    loader.close()
    assert recorded(job.run) == received == job.expected()
    with job.record(rank) as loader:
        loader.load_state_dict(state)
        assert [row(loader, batch) for batch in loader] == received[so_far:]


def test_with_on_error_raise_a_full_disk_stops_the_loop_which_goes_on_once_there_is_room(small):
    finish(small, fill_up_in_the_loop)
    assert recorded(small.run) == small.expected()


def fill_up_at_each_call(rank, job):
    with full(job.run) as cause, pytest.raises(ledger.LedgerError, match=f"{job.run}.*{cause}"):
        job.record(rank)
    loader, received = job.record(rank), []
    batches = iter(loader)
    take(loader, batches, received, 3)
    state = loader.state_dict()
    take(loader, batches, received, 4)
    with full(job.run) as cause, pytest.raises(ledger.LedgerError, match=f"attempts.*{cause}"):
        loader.load_state_dict(state)
    take(loader, batches, received, 6)
    with full(job.run) as cause:
        with pytest.warns(ledger.LedgerWarning, match=f"{job.run}.*{cause}.*The journals stay"):
            loader.close()
        with pytest.raises(ledger.LedgerError, match=f"{job.run}.*{cause}"):
            recover(job.run)
        assert recorded(job.run) == received
    assert not list(job.run.rglob("*.tmp"))
    assert recover(job.run).batches == 6


def test_a_full_disk_at_start_up_load_close_and_recovery(small):
    finish(small, fill_up_at_each_call)
    assert recorded(small.run) == small.expected()[:6]
    assert ledger.open(small.run).verify() == []


def obey_file_modes():
    """Root ignores them, until this thread and those that it starts give up their capabilities."""
    if os.geteuid() == 0:
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0


@contextmanager
def read_only(path):
    modes = {one: one.stat().st_mode for one in (path, *path.rglob("*"))}
    for one, mode in modes.items():
        one.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for one, mode in modes.items():
            with suppress(FileNotFoundError):
                one.chmod(mode)


def start_where_a_node_is_read_only(rank, job, node):
    obey_file_modes()
    with pytest.raises(ledger.LedgerError, match=f"{job.directory(node)}.*Permission denied"):
        job.record(rank)
    together()
    if node == 0:
        assert recorded(job.run) == job.expected()[:8:2]
        assert ledger.open(job.run).verify() == []
        with pytest.raises(ledger.LedgerError, match="Permission denied"):
            recover(job.run)


@pytest.mark.parametrize("node", [0, 1])
def test_a_read_only_directory_is_an_error_on_every_rank(tmp_path, node):
    job = Job(tmp_path, nodes=(0, 1))
    crash(job, last_step=3)
    before = files_in(job.directory(node))
    with read_only(job.directory(node)):
        finish(job, start_where_a_node_is_read_only, node)
    assert files_in(job.directory(node)) == before
    recover(job.run, [job.directory(1)])
    assert recorded(job.run) == job.expected()[:8]


def lose_a_folder_for_a_while(rank, job, folder, who_hears):
    """Only the helper writes to that folder."""
    shrink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ledger.LedgerWarning)
        loader, received = job.record(rank), []
        batches = iter(loader)
        if rank == 0:
            (job.run / folder).parent.mkdir(exist_ok=True)
            (job.run / folder).write_text("in the folder's way")
        together()
        take(loader, batches, received, 100)
        wait_until(lambda: rank != who_hears or caught)
        take(loader, batches, received, 150)
        together()
        if rank == 0:
            (job.run / folder).unlink()
        take(loader, batches, received)
        wait_until(lambda: rank != who_hears or "caught up" in str(caught[-1].message))
        loader.close(timeout=60)
    assert rank != who_hears or re.search(f"{job.run / folder}.*Training goes on", str(caught[0].message))
    return received


@pytest.mark.parametrize(("folder", "who_hears"), [("skips", 0), ("journal/gathered", 1)])
def test_what_the_gather_cannot_write_warns_and_is_written_later(tmp_path, folder, who_hears):
    job = Job(tmp_path, nodes=(0, 1), size=2000, epochs=1)
    received = finish(job, lose_a_folder_for_a_while, folder, who_hears)
    assert recorded(job.run) == by_step(received[0] + received[1]) == job.expected()
    assert not journals_in(tmp_path)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("crashed"), nodes=(0,), has_marks=False)
    crash(job, last_step=1)
    return job


def test_a_journal_cut_at_any_byte_gives_its_whole_frames(crashed, tmp_path):
    run = shutil.copytree(crashed.run, tmp_path / "run")
    (journal,) = journals_in(run)
    data, counts = journal.read_bytes(), []
    for end in range(len(data) + 1):
        journal.write_bytes(data[:end])
        rows = recorded(run)
        assert rows == crashed.notes(0)[: len(rows)]
        counts.append(len(rows))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2}
    # The second batch counts from its last byte on, which is that of its last index.
    assert data[: counts.index(2)].endswith(crashed.notes(0)[1]["indices"][-1].to_bytes(8, "little"))


@pytest.mark.parametrize("zeros", [0, 4096], ids=["half a frame", "zeros after a power loss"])
def test_a_run_resumes_after_a_journal_with_a_torn_end(crashed, tmp_path, zeros):
    job = replace(crashed, home=shutil.copytree(crashed.home, tmp_path / "copy"))
    (journal,) = journals_in(job.run)
    data = journal.read_bytes()
    journal.write_bytes(data + bytes(zeros) if zeros else data[:-20])
    assert ledger.open(job.run).verify() == []
    finish(job.next())
    assert recorded(job.run) == job.expected()
    assert ledger.open(job.run, attempt=0).batches().select(NOTED).to_pylist() == job.notes(0)


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("sealed"))
    finish(job)
    return job


@settings(max_examples=25)
@given(st.data(), st.sampled_from(["flip", "cut", "remove"]))
def test_a_damaged_finished_file_is_named_and_never_read(sealed, data, harm):
    files = sorted(sealed.run.rglob("*.arrow"))
    file = files[data.draw(st.integers(0, 2**16)) % len(files)]
    sound = file.read_bytes()
    at, bit = data.draw(st.integers(0, 2**16)) % len(sound), data.draw(st.integers(0, 7))
    try:
        file.write_bytes(sound[:at] + (bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :]) * (harm == "flip"))
        if harm == "remove":
            file.unlink()
        run = ledger.open(sealed.run)
        assert any(file.name in problem for problem in run.verify())
        with pytest.raises(ledger.LedgerError, match=re.escape(file.name)):
            {"metrics": run.metrics, "paces": run.audit}.get(file.parent.name, run.batches)()
    finally:
        file.write_bytes(sound)


def go_on(rank, job):
    with job.record(rank) as loader:
        loader.load_state_dict(job.saved()["data"])
        return [row(loader, batch) for _ in range(loader.epoch, job.epochs) for batch in loader]


def test_training_resumes_in_a_run_with_a_damaged_file(sealed, tmp_path):
    job = replace(sealed, home=shutil.copytree(sealed.home, tmp_path / "copy"), epochs=3)
    file = max(job.run.glob("batches/*.arrow"))
    sound = file.read_bytes()
    file.write_bytes(sound[:-1])
    received = finish(job.next(), go_on)
    assert by_step(received[0] + received[1]) == job.expected()[2 * 25 :]
    assert any(file.name in problem for problem in ledger.open(job.run).verify())
    file.write_bytes(sound)
    assert recorded(job.run) == job.expected()
