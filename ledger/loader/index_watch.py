"""Warning when an index may stop naming one sample, because the dataset looks it up in a list of its own."""

from collections.abc import Callable

from ledger.errors import warn
from ledger.loader.options import Options
from ledger.samples.index_lists import index_lists

_REMEDY = "Pass key_of= to record the samples that came back, and to have a replay checked."


class IndexWatch:
    """Each of its warnings comes once."""

    def __init__(self, options: Options) -> None:
        self._dataset, self._records_keys = options.dataset, options.key_finder is not None
        self._lists = index_lists(self._dataset)
        self.differs_among_ranks = self._has_changed = False

    def compare_ranks(self, is_alike: Callable[[str], bool]) -> None:
        """At start-up, on every rank."""
        self.differs_among_ranks = not is_alike(str(hash(tuple(self._lists.values()))))
        if self.differs_among_ranks and not self._records_keys:
            warn(
                f"The dataset's list of indices ({', '.join(self._lists)}) differs from rank to rank, so the same "
                "index may name another sample on each. Queries and keys would then name the wrong samples, and a "
                f"replay is right only on the same ranks. {_REMEDY}"
            )

    def follow_dataset(self) -> None:
        """The loader adapts to a change of the dataset, so the record knows of it."""
        self._lists = index_lists(self._dataset)

    def check_unchanged(self) -> None:
        """As a pass starts. A dataset with `set_epoch` may follow its epoch, which a resume and a replay tell it."""
        if self._has_changed or hasattr(self._dataset, "set_epoch"):
            return
        now = index_lists(self._dataset)
        if changed := [name for name, entries in self._lists.items() if now.get(name, entries) != entries]:
            self._has_changed = True
            warn(
                f"The dataset's list of indices ({', '.join(changed)}) has changed, so the same index may now name "
                "another sample. A resume or a replay is then exact only if your script makes that list as it was. "
                f"Draw it from the epoch's number, or save it with the checkpoint. {_REMEDY}"
            )
