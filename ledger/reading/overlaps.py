"""The checks of `verify` that find batches recorded twice, ranks in different epochs, and repeated samples."""

import itertools
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from ledger.format.tables import BATCHES
from ledger.reading.coverage import PASS_COLUMNS, PassDatasets, pass_pieces
from ledger.reading.history import History
from ledger.reading.index_set import IndexSet


def conflicting_batches(history: History) -> Iterator[str]:
    """Batches that stand in the history twice, and ranks that were at different batches or epochs at once."""
    twice = apart = 0
    first_twice = first_apart = ""
    in_step = not any(one.stream for one, _ in history.ancestors)  # under `forever`, a stream's epochs are its own
    for rows in history.scan(BATCHES, columns=["serial", "rank", "step", "epoch", "batch"]):
        rows = rows.sort_by([("serial", "ascending"), ("rank", "ascending")])
        serial, rank, step, epoch, batch = (column.to_numpy() for column in rows.columns)
        same_round = np.diff(serial) == 0
        doubles = np.flatnonzero(same_round & (np.diff(rank) == 0))
        drifts = np.flatnonzero(same_round & in_step & ((np.diff(epoch) != 0) | (np.diff(batch) != 0)))
        if len(doubles) and not twice:
            first_twice = f"A batch of rank {rank[doubles[0]]} at step {step[doubles[0]]} is recorded twice"
        if len(drifts) and not apart:
            at = drifts[0]
            first_apart = (
                f"Ranks overlap: at step {step[at]}, rank {rank[at]} is in epoch {epoch[at]} "
                f"and rank {rank[at + 1]} in epoch {epoch[at + 1]}, at their batches {batch[at]} and {batch[at + 1]}"
            )
        twice, apart = twice + len(doubles), apart + len(np.unique(serial[drifts]))
    if twice:
        yield f"{first_twice}; batches recorded twice in all: {twice}."
    if apart:
        yield f"{first_apart}; rounds of batches affected: {apart}."


def repeated_samples(history: History) -> Iterator[str]:
    """Indices twice in a pass whose sampler promises each once."""
    promised = [ancestor.attempt.number for ancestor in history.ancestors if ancestor.attempt.each_once]
    if not promised:
        return
    stream = pass_pieces(BATCHES, history.scan(BATCHES, columns=PASS_COLUMNS))
    datasets = PassDatasets(history)
    for (number, epoch), group in itertools.groupby(stream, attrgetter("pass_and_epoch")):
        opening = next(group)
        last = datasets.attempt_of(number, opening)
        samples, batches = IndexSet(last.dataset_length), IndexSet(2**63 - 1)
        count, first = 0, ""
        for piece in itertools.chain([opening], group):
            columns, indices = piece.columns, piece.indices._replace(values=datasets.indices(piece, last))
            # `set_order` may deliver a whole batch again, under its own number.
            ids = columns["rank"] << 40 | columns["batch"]
            counted = np.zeros(len(ids), bool)
            counted[np.unique(ids, return_index=True)[1]] = True
            counted &= ~batches.holds(ids) & np.isin(columns["attempt"], promised)
            batches.add(ids)
            values = indices.values if counted.all() else indices.values[counted[indices.rows()]]
            if len(again := samples.add(values[values != -1])) and not count:
                row = indices.rows()[indices.values == again[0]][-1]
                first = f"index {again[0]}, on rank {columns['rank'][row]} at step {columns['step'][row]}"
            count += len(again)
        if count:
            yield f"Ranks overlap in epoch {epoch}: {count} of its samples came again, such as {first}."
