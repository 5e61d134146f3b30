"""A few rounds of the soak, and proof that its checks can fail."""

import pytest
from msgspec.structs import replace

from ledger.loader.tracker import PassTracker
from ledger.recording.journal import Journal
from tests.helpers import soak
from tests.helpers.fault_jobs import Job, crash, finish, train, train_and_crash


def test_the_soak_loses_and_repeats_nothing(capsys):
    soak.main(["--kills", "8"])
    assert "Nothing was lost or repeated" in capsys.readouterr().out


def crash_with_a_buffered_journal(rank, job, last_step):
    append, held = Journal.append, []

    def buffered(journal, frames):
        held.append(frames)
        if len(held) > 3:
            append(journal, held.pop(0))

    Journal.append = buffered
    train_and_crash(rank, job, last_step)


def resume_one_sample_late(rank, job):
    restore = PassTracker.restore
    PassTracker.restore = lambda tracker, position: restore(tracker, replace(position, offset=position.offset + 1))
    train(rank, job)


@pytest.mark.parametrize(
    ("first", "second", "finding"),
    [
        (crash_with_a_buffered_journal, train, "batches lost or repeated"),
        (train_and_crash, resume_one_sample_late, "each sample once"),
    ],
)
def test_the_soak_finds_a_fault_that_was_put_in(tmp_path, first, second, finding):
    job = Job(tmp_path, epochs=1)
    crash(job, 7, first)
    behind = job.saved()["behind"]
    finish(job.next(), second)
    with pytest.raises(AssertionError, match=finding):
        soak.check([(job, [0]), (job.next(), [0, 1])], [*behind, [1, None]])
