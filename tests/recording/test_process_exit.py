"""However a script ends, its process leaves with its own exit code, and the ledger has all that it received."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import ledger
from ledger.recording.recovery import recover
from tests.helpers.endings import LAST_STEP, job_of
from tests.helpers.fault_jobs import journals_in, recorded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    command = [sys.executable, "-m", "tests.helpers.endings", folder]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as scripts:
        try:
            assert scripts.wait(240) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(scripts.pid, signal.SIGKILL)
    return folder


def outcome(job, rank):
    return int((job.home / f"code-{rank}").read_text()), (job.home / f"stderr-{rank}").read_text()


def assert_logged(job):
    assert ledger.open(job.run).metrics()["value"].to_pylist() == [sum(row["indices"]) for row in job.all_notes()]


@pytest.mark.parametrize(("ending", "expected"), [("just ends", 0), ("destroys the group", 0), ("exits with 3", 3)])
def test_a_script_that_ends_leaves_everything_sealed(folder, ending, expected):
    job = job_of(folder, ending)
    for rank in range(2):
        code, errors = outcome(job, rank)
        assert code == expected, errors
        assert "ledger" not in errors.lower()
    assert not journals_in(job.home)
    assert recorded(job.run) == job.expected()[: 2 * (LAST_STEP + 1) if expected else None]
    assert_logged(job)


def test_a_script_that_raises_keeps_its_error_and_what_it_logged(folder):
    job = job_of(folder, "raises")
    for rank in range(2):
        code, errors = outcome(job, rank)
        assert code == 1, errors
        assert "FloatingPointError: the loss is not finite" in errors
    assert not journals_in(job.run)
    if "ledger recover" in errors:  # a failing job waits only briefly for its other ranks
        recover(job.run, [job.directory(1)])
    assert recorded(job.run) == job.expected()[: 2 * (LAST_STEP + 1)]
    assert_logged(job)


def test_a_rank_exits_cleanly_while_rank_0_is_stopped(folder):
    job = job_of(folder, "rank 0 stopped")
    code, errors = outcome(job, 1)
    assert code == 0, errors
    assert f"the journal is in {job.directory(1) / 'journal'}" in errors
    recover(job.run, [job.directory(1)])
    assert recorded(job.run) == job.all_notes()
