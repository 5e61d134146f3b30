"""A pass that is open while a newer one runs over the same dataset, such as a peek."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ledger.format.bookmarks import Values
from ledger.stream.dataset_state.values import AS_AT_FIRST, is_count
from ledger.stream.iterating.reader import StreamReader

Later = dict[str, tuple[str, str]]
"""What side passes within a pass have changed, from what to what. It holds from the next pass on."""


class Aside(NamedTuple):
    """The older pass, and what it needs to go on as if there had been no other."""

    reader: StreamReader
    restore: Callable[[], None]
    own: Values
    """The stream's own attributes, as that pass had them."""
    left: Values
    """And as the newer pass found them."""
    later: Later
    inner: Any
    """Its persistent workers."""

    def changed_by(self, newer: StreamReader | None, now: Values, built_with: dict[str, int]) -> Later:
        """`now` has the stream's own attributes as the newer pass has left them."""
        left, older = self.left, self.reader
        if newer is not None and newer.start.reading == older.start.reading:
            # It has read the resumed pass again. A fresh one would have counted on from where that stands.
            was = {name: str(number) for name, number in built_with.items()} | older.opening.values
            counts = {name: text for name, text in left.items() if is_count(text) and is_count(was.get(name, "0"))}
            now = left | {name: str(2 * int(text) - int(was.get(name, 0))) for name, text in counts.items()}
        changed = (name for name in now.keys() | left.keys() if now.get(name) != left.get(name))
        return self.later | {name: (self.own.get(name, AS_AT_FIRST), now.get(name, AS_AT_FIRST)) for name in changed}
