"""`ledger.unseen`, and leaving samples out of a stream by their keys."""

import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError
from ledger.format.bookmarks import Note
from ledger.format.extras import SampleKeys
from ledger.samples.key_of import KeyFinder, key_text, storable, unwanted_among
from ledger.samples.noting import heard
from ledger.stream.iterating.key_hashes import HadKeys

Exclusions = Sequence[tuple[int, frozenset[str]]]
"""The excluded keys, each set with the turn from which it holds. A resume can bring another in mid-pass."""

_MOST_FOLLOWED = 1 << 23


class _Asked(threading.local):
    """The sieve of the stream that this thread is reading just now."""

    sieve: "Sieve | None" = None
    has_read = False


_asked = _Asked()
_latest: "weakref.ref[Sieve] | None" = None
"""For the threads on which a dataset reads ahead, as `interleave_datasets` does."""


def unseen(key: Any) -> bool:
    """For use inside a dataset, ahead of decoding and packing: whether the sample with this key is wanted.

    It is false for what `exclude=` names, and for what an epoch has had when `resume="adapt"` reads it anew. Outside
    a recorded loader it is always true.
    """
    if (notes := heard.notes) is not None and notes.wants is not None:  # in a dataset with indices
        return notes.wants(storable(key_text(key)))
    sieve = _asked.sieve if _asked.has_read or _latest is None else _latest()
    return sieve is None or sieve.ask(key_text(key))


def is_wanted(key_finder: KeyFinder, sample: Any) -> bool:
    """For a framework that deals samples out among ranks, whose shares stay even only if it asks before it does."""
    if (sieve := _asked.sieve) is None or sieve.is_idle:
        return True
    key = key_finder.of_sample(sample)
    return not isinstance(key, str) or sieve.ask(key)


class Sieve:
    """What one worker leaves out of one pass. Inside a `with` block, it answers `unseen`."""

    def __init__(self, exclusions: Exclusions, had: HadKeys | None) -> None:
        self.is_idle = had is None and not any(keys for _, keys in exclusions)
        self.met, self.asks = 0, False
        self._exclusions, self._had = exclusions, had
        self._excluded: frozenset[str] = frozenset()
        # A key that comes a second time is let through, or an endless stream would never give it again. Only so
        # many keys have a bit for that, and the others go by the last of those that came.
        self._spacing = -(-had.count // _MOST_FOLLOWED) if had and had.count else 1
        self._came = bytearray(had.count // self._spacing // 8 + 1 if had else 0)
        self._has_gone_round = False
        self._outer: Sieve | None = None
        self._reference = weakref.ref(self)

    def came(self) -> bytes:
        return zlib.compress(bytes([self._has_gone_round]) + self._came, 1) if self._had else b""

    def go_on_from(self, note: Note) -> None:
        self.met, self.asks = note.met, note.asks
        with suppress(zlib.error):  # it has none
            if len(came := zlib.decompress(note.came)) == len(self._came) + 1:
                self._has_gone_round, self._came = bool(came[0]), bytearray(came[1:])

    def take_turn(self, turn: int) -> "Sieve":
        for first, keys in self._exclusions:
            if turn >= first:
                self._excluded = keys
        return self

    def __enter__(self) -> None:
        global _latest
        self._outer, _asked.sieve, _asked.has_read, _latest = _asked.sieve, self, True, self._reference

    def __exit__(self, *_: object) -> None:
        _asked.sieve = self._outer

    def ask(self, key: str) -> bool:
        self.asks = True
        return self.is_idle or self._is_wanted(key, counts=True)

    def _is_wanted(self, key: str, counts: bool) -> bool:
        if self._had is not None and (place := self._had.place_of(key)) is not None:
            if not place % self._spacing:
                byte, bit = divmod(place // self._spacing, 8)
                self._has_gone_round = bool(self._came[byte] >> bit & 1)
                self._came[byte] |= 1 << bit
            self.met += counts or not self._has_gone_round
            if not self._has_gone_round:
                return False
        return storable(key) not in self._excluded

    def keeps_sample(self, key: str | None) -> bool:
        return key is None or self._is_wanted(key, counts=not self.asks)

    def rows_to_replace(self, keys: SampleKeys) -> list[int]:
        """In a batch that the dataset has made without asking `unseen`: the rows that have an excluded key."""
        return [] if self.asks else unwanted_among(keys, self._excluded)

    def keeps_pack(self, keys: Sequence[str | None], is_inside: bool) -> bool:
        """A pack cannot be taken apart. `is_inside` says that the dataset runs in this process, so that its calls of
        `unseen` would have been heard."""
        named = [key for key in keys if key is not None]
        is_excluded = any(storable(key) in self._excluded for key in named)
        if self.asks:  # it was in the dataset's buffer already when a resume brought the exclusion
            return not is_excluded
        was_had = self._had is not None and any(self._had.place_of(key) is not None for key in named)
        if is_excluded or was_had or (is_inside and (self._excluded or self._had is not None)):
            raise LedgerError(
                "Some keys are to be left out, and the dataset gives packs or whole batches, which cannot be taken "
                "apart. Let it pass over each document for which ledger.unseen(key) is false, before it packs them."
            )
        return True
