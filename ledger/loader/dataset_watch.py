"""Warning when an index may not name one sample: the ranks have different datasets, or the loop reorders one."""

from collections.abc import Callable, Iterable

from ledger.errors import warn
from ledger.loader.options import Options
from ledger.samples.sample_lists import glimpses

_RECORD_KEYS = "Pass key_of= to record the samples that came back, and to have a replay checked."
_WHOLE_DATASET = (
    "Give every rank the whole dataset. Or keep the parts, and pass local=True with a directory and a state for each "
    "rank. If the ranks do have the same dataset, shard=True says so."
)


class DatasetWatch:
    """Each of its warnings comes once."""

    def __init__(self, options: Options) -> None:
        self._options, self._lists = options, glimpses(options.dataset, only_naming=True)
        self.differs_among_ranks = False
        """Whether a list that names the samples does."""
        self._doubt_of_split: str | None = None
        self._has_changed = False

    def compare_ranks(self, differing: Callable[[dict[str, str]], list[str]], splits_unasked: bool) -> None:
        """At start-up, on every rank. `differing` gives the names whose values are not the same on all."""
        options, seen = self._options, glimpses(self._options.dataset, only_naming=not splits_unasked).values()
        naming = differing(_by_name((one.name, one.names) for one in seen))
        self.differs_among_ranks = bool(naming)
        rows = [("its rows", "".join(options.rows or ()))]
        others = differing(_by_name([*((one.name, one.entries) for one in seen), *rows])) if splits_unasked else []
        can_tell = options.rows or (options.keys and options.keys.given) or any(one.is_telling for one in seen)
        if splits_unasked and (others or not can_tell):
            sign = "it cannot tell whether they all have the same"
            sign = f"the ranks' datasets differ in {', '.join(others)}" if others else sign
            self._doubt_of_split = (
                f"This loader has no sampler for several ranks, so the ledger splits its dataset among them, and "
                f"{sign}. If each rank holds only its own part, most samples are not trained on. {_WHOLE_DATASET}"
            )
        elif naming and options.key_finder is None:
            warn(
                f"The dataset's list of samples ({', '.join(naming)}) differs from rank to rank, so the same index may "
                "name another sample on each. Queries and keys would then name the wrong samples, and a replay is "
                f"right only on the same ranks. {_RECORD_KEYS}"
            )

    def warn_of_split(self) -> None:
        """As a pass starts, unless it is a framework that would have split the loader too."""
        doubt, self._doubt_of_split = self._doubt_of_split, None
        if doubt:
            warn(doubt)

    def follow_dataset(self) -> None:
        """The loader adapts to a change of the dataset, so the record knows of it."""
        self._lists = glimpses(self._options.dataset, only_naming=True)

    def check_unchanged(self) -> None:
        """As a pass starts. A dataset may follow its epoch, since a resume and a replay tell it that."""
        if self._has_changed:
            return
        before, self._lists = self._lists, glimpses(self._options.dataset, only_naming=True)
        changed = {
            one.name
            for place, one in self._lists.items()
            if not one.may_follow_epoch and before.get(place, one).names != one.names
        }
        if changed:
            self._has_changed = True
            warn(
                f"The dataset's list of samples ({', '.join(sorted(changed))}) has changed, so the same index may now "
                "name another sample. A resume or a replay is then exact only if your script makes that list as it "
                f"was. Draw it from the epoch's number, or save it with the checkpoint. {_RECORD_KEYS}"
            )


def _by_name(hashes: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """The parts of a dataset may have lists of one name."""
    joined: dict[str, str] = {}
    for name, value in hashes:
        if value:
            joined[name] = joined.get(name, "") + value
    return joined
