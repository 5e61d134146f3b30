"""The loaders of a watched process: which new object is a known loader again, and what each is called in the run."""

import itertools
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ledger.format.watched import TRAINED, LoaderFacts, Root
from ledger.watching import describing, loaders
from ledger.watching.folder import Folder
from ledger.watching.job import trainers_step
from ledger.watching.loaders import Built
from ledger.watching.process import this
from ledger.watching.watched_loader import WatchedLoader

_MOST = 64
"""Of the loaders that the job has let go of, so many keep their journals open."""


class Roster:
    """A name has to be the same on all ranks and in each launch, so it comes from what the loader is used for."""

    def __init__(self, folder: Folder) -> None:
        self.all: list[WatchedLoader] = []
        """Oldest first, without the retired ones."""
        self._folder, self._roots = folder, itertools.count()

    def find(self, loader: Any) -> WatchedLoader:
        """The job begins a pass over that object."""
        self.all = [watched for watched in self.all if not watched.is_retired]
        built, length = loaders.built(loader), describing.length_of(loader)
        for known in reversed(self.all):
            if (
                known.built is built
                and known.data.facts.length == length
                and not (known.keys and known.keys.have_moved())
            ):
                return known
        data, keys = describing.describe(loader)
        if keys is not None:  # the dataset must not be kept alive
            keys = replace(
                keys, spot_checks=[(describing.proxy_of(owner), at, path) for owner, at, path in keys.spot_checks]
            )
        alike = (known for known in self.all if replace(known.data.facts, twins=0) == data.facts)
        if earlier := [known for known in alike if _is_built_again(known, loader, built)]:
            # One line may build several that are read side by side. They come again in the same order.
            known = min(earlier, key=lambda known: (not known.data.is_dataset(loader.dataset), known.last_moment))
            known.take_over(data, keys, built)
            return known
        twins = sum(replace(known.data.facts, twins=0).shape == data.facts.shape for known in self.all)
        data = replace(data, facts=replace(data.facts, twins=twins))
        for known in [known for known in self.all if not (known.built.is_alive or known.is_trained)][:-_MOST]:
            known.retire()
        watched = WatchedLoader(self._folder, self._free_name(_stem_of(data.facts)), data, keys, built)
        watched.describe(root=self._root_of(loader.dataset) if length and not self._folder.shard.rank else None)
        self.all.append(watched)
        return watched

    def _root_of(self, dataset: Any) -> Root | None:
        if (found := describing.root_of(dataset)) is None:
            return None
        (root, picks), known = found, (other for other in self.all if other.built.is_alive)
        same = next((other.facts.root for other in known if other.data.is_root(root)), None)
        file = None if picks is None else self._folder.keep_column("picked", pa.array(picks))
        return Root(same.number if same else next(self._roots), file) if file or picks is None else None

    def again(self, retired: WatchedLoader) -> WatchedLoader:
        """In place of a loader that gives batches again."""
        self.all.append(
            WatchedLoader(
                self._folder, self._free_name(_stem_of(retired.data.facts)), retired.data, None, retired.built
            )
        )
        self.all[-1].length, self.all[-1].column = retired.length, retired.column
        kept = {name: getattr(retired.facts, name) for name in ("facts", "key_field", "has_keys")}
        self.all[-1].facts = replace(self.all[-1].facts, **kept)
        return self.all[-1]

    def _free_name(self, stem: str, of: WatchedLoader | None = None) -> str:
        taken = {other.facts.loader for other in self.all if other is not of and not other.is_retired}
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in taken)

    def note_first_work(self, watched: WatchedLoader) -> None:
        """For a job that dies before its first step has settled the name."""
        if not any(other.is_trained for other in self.all):
            watched.describe(loader=self._free_name(TRAINED, watched))

    def settle(self, watched: WatchedLoader, is_trained: bool, weights: str | None, marked: Any) -> None:
        """A loader that comes after another takes its name. With the same model, it also goes on with its history.

        `weights` is the mark that the optimizer `marked` had before its first step.
        """
        earlier = (other for other in reversed(self.all) if _has_taken_over(watched, other, is_trained))
        name, follows, watched.is_trained = watched.facts.loader, None, is_trained
        if (before := next(earlier, None)) is not None:
            is_same_model = not (before.model and watched.model) or before.model.is_part_of(watched.model)
            name, follows = before.facts.loader, before.following()
            follows = follows if is_same_model or not is_trained else None
            watched.is_later_model |= follows is None and is_trained
        elif is_trained or watched.is_named_as_trained:
            name = self._free_name(TRAINED if is_trained else _stem_of(watched.data.facts), watched)
        accumulate = watched.timeline.clock.batches_per_step if is_trained else 1
        has_peers = is_trained and self._folder.shard.world_size > 1
        watched.timeline.rows.keep_all()
        watched.timeline.rows.is_unsure = False
        watched.describe(
            loader=name,
            is_settled=True,
            follows=follows,
            loaded=tuple(this.loaded),
            weights=weights
            if not watched.is_later_model or (watched.model and watched.model.optimizer() is marked)
            else None,
            needs_same_weights=watched.is_later_model,
            accumulate=accumulate,
            replica=watched.model.replica() if watched.model and has_peers else None,
            logged_at=trainers_step() if is_trained else None,
        )


def _stem_of(facts: LoaderFacts) -> str:
    return facts.dataset if facts.length is None else f"{facts.dataset}-{facts.length}"


def _is_built_again(known: WatchedLoader, loader: Any, built: Built) -> bool:
    """It has the very same sampler, or was built after the other's last use, by its lines or on its dataset."""
    if known.data.is_order(describing.order_of(loader)):
        return True
    is_alike = known.data.is_dataset(loader.dataset) or (built.lines is not None and built.lines == known.built.lines)
    return is_alike and built.moment > known.last_moment


def _has_taken_over(watched: WatchedLoader, other: WatchedLoader, is_trained: bool) -> bool:
    if other is watched or other.is_retired or not other.facts.is_settled or other.is_trained != is_trained:
        return False
    pass_ = other.timeline.pass_
    if other.last_moment > watched.first_moment or (pass_ is not None and not pass_.is_over):
        return False
    is_alike = other.built.lines == watched.built.lines and _stem_of(other.data.facts) == _stem_of(watched.data.facts)
    return is_trained or (is_alike and not other.built.is_alive)
