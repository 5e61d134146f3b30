"""Each entry of the tables in `ledger/loader/passes.py`, reached by calls that a loop or a framework makes."""

from contextlib import nullcontext
from functools import partial

import pytest

import ledger
from ledger.loader import passes
from ledger.loader.framework import FrameworkDriver
from tests.helpers.loops import Watched, oracle, plain

SIZE, BATCH_SIZE = 6, 2

# The calls, and the batches that the history then has, as (epoch, batch). An epoch has three batches, and "fail"
# spoils the next one. "!" marks a call that is refused.
CASES = {
    "iter next next next next": [(0, 0), (0, 1), (0, 2)],
    "iter next iter next next": [(0, 0), (0, 1)],
    "iter next log log save iter next next": [(0, 0), (1, 0), (1, 1)],
    "iter next save save next log": [(0, 0), (0, 1)],
    "iter next save next next next": [(0, 0), (0, 1), (0, 2)],
    "iter next next log": [(0, 0), (0, 1)],
    "iter next next save !advance": [(0, 0), (0, 1)],
    "iter fail !next next next": [(0, 1), (0, 2)],
    "iter next next fail !next next": [(0, 0), (0, 1)],
    "iter fail !next !advance": [],
    "iter next advance next advance": [(0, 0), (0, 1)],
    "iter next next next next advance log": [(0, 0)],
    "attach attach iter next next next commit commit commit end": [(0, 0), (0, 1), (0, 2)],
    "peers iter next save log iter next save next": [(0, 0), (0, 1)],
    "peers iter next save fail !next next": [(0, 0), (0, 2)],
    "iter next advance log next next next attach commit end": [(0, 0), (0, 1)],
}


class Loop:
    def __init__(self, loader):
        self.loader, self.driver = loader, FrameworkDriver(loader, "The loader")
        self.save, self.advance, self.log = loader.state_dict, loader.advance, partial(loader.log, loss=1.0)
        self.attach, self.commit, self.end = self.driver.attach, self.driver.commit, self.driver.end_epoch

    def peers(self):
        """As in a job of several ranks."""
        plan = self.loader._session.plan
        plan.__class__ = type("WithPeers", (type(plan),), {"has_peers": True})

    def iter(self):
        self.batches = iter(self.loader)

    def next(self):
        try:
            next(self.batches, None)
        finally:
            self.loader.dataset.broken = ()

    def fail(self):
        self.loader.dataset.broken = range(SIZE)


def play(calls, run):
    with ledger.record(plain(Watched(SIZE), BATCH_SIZE), run) as loader:
        loop = Loop(loader)
        for call in calls.split():
            with pytest.raises(ledger.LedgerError) if call.startswith("!") else nullcontext():
                getattr(loop, call.lstrip("!"))()


pytestmark = pytest.mark.filterwarnings("ignore:The loader is at step 1 before training starts")


@pytest.mark.parametrize(("calls", "batches"), CASES.items(), ids=CASES)
def test_the_history_has_what_the_loop_received(calls, batches, run):
    play(calls, run)
    expected = [oracle([epoch], SIZE, BATCH_SIZE)[batch] for epoch, batch in batches]
    assert ledger.open(run).batches()["indices"].to_pylist() == expected


def test_the_cases_take_every_transition(tmp_path, monkeypatch):
    untaken = set()

    class Row(dict):
        def __getitem__(self, event):
            untaken.discard((self.state, event))
            return super().__getitem__(event)

    for table in passes.MODE, passes.FLOW, passes.COMMIT:
        for state, events in table.items():
            untaken |= {(state, event) for event in events}
            monkeypatch.setitem(table, state, Row(events))
            table[state].state = state
    assert untaken
    for number, calls in enumerate(CASES):
        play(calls, tmp_path / str(number))
    assert not untaken
