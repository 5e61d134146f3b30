"""One iterator's pass over a watched loader, and the batches that it gives."""

import copy
import sys
import weakref
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ledger import hooks
from ledger.order.batches import BatchInfo
from ledger.samples.collating.dropping import without
from ledger.samples.key_of import encoded
from ledger.watching import describing, loaders
from ledger.watching.tap import Note, Tapped

if TYPE_CHECKING:
    from ledger.watching.replaying import Script
    from ledger.watching.rows import Row
    from ledger.watching.timeline import Before
    from ledger.watching.watched_loader import WatchedLoader

_CALLERS = 3
_NO_POSITION = np.zeros(1, np.int64)


class Pass:
    """It keeps nothing of the job's alive: workers end with their iterator, and a `collate_fn` may hold a model."""

    def __init__(self, watched: "WatchedLoader", iterator: Any, loader: Any, tapped: Tapped) -> None:
        self.watched = watched
        self.tapped = cast(Tapped, weakref.proxy(tapped))
        self.iterator: weakref.ref[Any] | None = weakref.ref(iterator)
        self.script: Script | None = None
        self.number = 0
        """Among the timeline's passes. It is the epoch too, until the journal is bound."""
        self.before: Before | None = None
        """How the timeline stood, for as long as the pass may be taken back."""
        self.newest: Row | None = None
        self.sampler_epoch: int | None = None
        self.given = self.first_moment = 0
        self.has_work = self.has_run_out = False
        self.ranks_to_deal_to = 1 if watched.folder.shard.rank else watched.folder.shard.world_size
        self.callers: list[int] = []
        """For each of its first batches, a hash of the lines that have asked for it."""
        self._built, self._is_in_range = loaders.built(loader), describing.keeps_in_range(loader)
        self.round = describing.batches_in_round(loader)
        """If its iterator goes on from epoch to epoch: the batches in each. Each is then a pass."""
        self._batches = self.round or describing.batches_in_pass(loader)
        self._padding = describing.padding_in_pass(loader, repeats=self.round is not None)
        self._next_number = self._samples = 0
        self.note_epoch()

    def note_epoch(self) -> None:
        """Just before the sampler is first asked, since some count on by themselves as they run out."""
        iterator: Any = self.iterator and self.iterator()
        self.sampler_epoch = describing.epoch_of([*loaders.samplers_in(iterator._index_sampler), iterator._dataset])

    def next_round(self) -> "Pass":
        later, self.iterator = copy.copy(self), None
        later.before = later.newest = None
        later.given = later.first_moment = 0
        later.has_work, later.callers = False, []
        return later

    @property
    def is_begun(self) -> bool:
        return bool(self.given or self.has_run_out or (self.script and self.script.is_begun))

    @property
    def is_primed(self) -> bool:
        first = self.callers[:_CALLERS]
        return len(first) > 1 and first[0] != first[1] == first[-1]

    @property
    def has_shown_dealing(self) -> bool:
        """Whether, before any work, one line has just taken a batch for each rank, and another as many again."""
        size, callers = self.ranks_to_deal_to, self.callers
        is_due = size > 1 and self.given == 2 * size and not self.has_work
        return is_due and len(set(callers[:size])) == 1 and callers[size] != callers[0]

    @property
    def has_made_round(self) -> bool:
        return self._next_number == self.round

    @property
    def is_left(self) -> bool:
        """Whether the job has let go of the iterator, or has set it back to the start."""
        return self.iterator is None or self.iterator() is None

    @property
    def is_over(self) -> bool:
        return self.has_run_out or self.is_left or (self.newest is not None and self.newest.batch.last)

    def batch_of(self, note: Note) -> BatchInfo:
        if not self.given:
            self._begin(note)
        if self.given < max(_CALLERS, self.ranks_to_deal_to + 1) and not self.has_work:
            self.callers.append(hash(tuple(hooks.calling_lines())))
        watched, number, items = self.watched, self._next_number, None
        self._next_number, self.given = number + 1, self.given + 1
        if watched.length is None:
            indices = np.arange(self._samples, self._samples + note.count)
            self._samples += note.count
            if note.asked is not None and note.facts.keys is None:
                asked = np.frombuffer(note.asked, "<i8").tolist() if isinstance(note.asked, bytes) else note.asked
                note.facts.keys = encoded(without(list(map(_as_key, asked)), note.facts.dropped))
        elif watched.column is not None:
            assert isinstance(note.asked, list), "the sampler has given items of another kind than at first"
            indices, items = np.array([item[watched.column] for item in note.asked]), describing.as_objects(note.asked)
            indices %= watched.length
        else:
            indices = np.frombuffer(note.asked, "<i8")  # type: ignore[arg-type]
            if (
                not self._is_in_range and max(indices.view("<u8").data, default=0) >= watched.length
            ):  # the dataset goes round
                indices, items = indices % watched.length, describing.as_objects(indices)
        is_last = number + 1 == self._batches
        return BatchInfo(
            indices, _NO_POSITION, is_last * self._padding, 0, 0, is_last, number, None, False, items, note.facts
        )

    def _begin(self, note: Note) -> None:
        """By now the sampler has begun, and a loader with a state of its own has gone to where that was saved."""
        iterator: Any = self.iterator and self.iterator()
        self._next_number = max(0, iterator._num_yielded - 1) % (self.round or sys.maxsize)
        if self.round:  # its iterator is older than the job's call of `set_epoch`
            self.note_epoch()
        self._batches = self._batches or self._built.length
        if note.asked is None and self.tapped.in_workers:
            note.facts.workers = iterator._num_workers, iterator._base_seed
        self.watched.note_kind(note)


def _as_key(item: Any) -> str:
    return ",".join(map(str, item)) if isinstance(item, tuple | list) else str(item)
