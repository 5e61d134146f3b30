"""Loading one batch under its seeds. This is all of the ledger that runs in a worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import Dataset, default_collate, get_worker_info

from ledger.errors import LedgerError, pass_on_if_signalled, warn
from ledger.format.attempts import SMALL_DIGESTS
from ledger.format.details import Mark
from ledger.format.extras import SampleKeys, keys_in
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.order import seeds
from ledger.order.batches import BatchInfo, LoadFacts
from ledger.order.refilling import places_without
from ledger.randomness import generators
from ledger.samples.collating.dropping import without
from ledger.samples.collating.following import followed
from ledger.samples.collating.matching import RowMatcher
from ledger.samples.digest import digest_of
from ledger.samples.held_generators import GeneratorFinder, HeldGenerators
from ledger.samples.key_of import KeyFinder, encoded, noted_keys, sources_of, unwanted_among
from ledger.samples.marks import generator_states, mark_of
from ledger.samples.noted_generators import States, set_to
from ledger.samples.noting import Notes
from ledger.samples.prints import prints_of
from ledger.samples.small_digest import small_digest_of

Indexing = Literal["each", "one", "list"]
"""How a batch's indices reach the dataset. The last two are for a loader with `batch_size=None`."""
Hashing = Literal["small", "whole"] | None
"""Which digest a batch gets."""
WORKER_SETTINGS = "num_workers", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"


class Request(msgspec.Struct, frozen=True, gc=False):
    """What to load. It is the part of a `BatchInfo` that a worker needs."""

    items: list[Any]
    """The indices, or whatever else the sampler gave."""
    seed: int | None
    positions: list[int] | None = None
    """If each sample is seeded on its own."""
    hashing: Hashing = None
    seeds_held: bool = True
    repeats: tuple[int | None, Sequence[int], bool] | None = None
    """In a replay: the dataset's epoch, the places of the samples that were None, and whether the batch was None."""
    recorded: tuple[int, int] | None = None
    """In a replay: the digest that the batch had, and the threads of the job's own process."""
    marks: int = 0
    """How many of the first samples get a mark."""
    generators: States | None = None
    """In the replay of a watched job: what the generators are set to, in place of a seed."""
    prints: bool = False
    spares: tuple[int, list[Any]] | None = None
    """If a sample may show an excluded key: how many of the items are padding, and others to take their place."""
    wanted: frozenset[str] | None = None
    """In a replay: the keys that the batch had, which are all that `ledger.unseen` is true for."""


def request_for(hashing: Hashing, batch: BatchInfo) -> Request:
    items = _items_of(batch)
    positions = batch.positions.tolist() if batch.per_sample else None
    if (recorded := batch.recorded) is None:
        spares = None if batch.spares is None else (batch.padding, _items_of(batch.spares))
        return Request(items, batch.load_seed, positions, hashing, spares=spares)
    facts, digest = batch.facts, None
    if facts.digest is not None:
        hashing, digest = "small" if facts.digest < SMALL_DIGESTS else "whole", (facts.digest, recorded.threads)
    repeats = (facts.dataset_epoch, facts.were_none, facts.is_none) if recorded.repeats_loading else None
    request = Request(items, batch.load_seed, positions, hashing, recorded.seeds_held, repeats, digest)
    wanted = frozenset(keys_in(facts.keys)) if recorded.excludes_keys else None
    return replace(request, generators=recorded.generators, wanted=wanted)


def _items_of(batch: BatchInfo) -> list[Any]:
    return (batch.indices if batch.items is None else batch.items).tolist()  # type: ignore[no-any-return]


Loaded = tuple[Any, LoadFacts | None]
"""A collated batch, and its facts. A stream's has none."""
_Made = tuple[Any, LoadFacts]


class _Unwanted(Exception):
    """Its argument has the places of the samples that have shown an excluded key."""


@dataclass
class BatchDataset(Dataset[Loaded]):
    """A dataset whose items are whole batches: it answers a request with the collated batch."""

    dataset: Any
    collate: Callable[[Any], Any]
    lookup: Indexing
    epoch: DatasetEpoch | None
    seeds_globals: bool = True
    """False where the model draws from the global generators on another thread."""
    key_finder: KeyFinder | None = None
    source_finder: KeyFinder | None = None
    excluded: frozenset[str] = frozenset()
    """The keys to look for in the loaded samples."""
    _notes: Notes = field(default_factory=lambda: Notes([]))
    _has_had_keys: bool = False
    _finder: GeneratorFinder | None = None
    _threads: int | None = None
    """In a replay: the number of threads on which batches have come out as recorded, if it is not this process's."""
    _has_warned: bool = False
    _drew: bool = False
    """Whether loading the samples drew random numbers. It is noted only for a batch that gets marks."""
    _matcher: RowMatcher = field(default_factory=RowMatcher)

    def __getitem__(self, request: Request) -> Loaded:
        if request.spares is not None:
            return self._load_wanted(request, *request.spares)
        if request.recorded is None or get_worker_info() is not None:
            return self._load(request)
        # Torch rounds some transforms by its number of threads. The job had one if it loaded in workers.
        (digest, jobs), own = request.recorded, torch.get_num_threads()
        for threads in dict.fromkeys([self._threads or own, own, 1, jobs]):
            with _on_threads(threads):
                batch, facts = self._load(request)
            if facts.digest in (digest, None):
                self._threads = None if threads == own else threads
                break
        return batch, facts

    def _load_wanted(self, request: Request, padding: int, spares: list[Any]) -> Loaded:
        """If samples show an excluded key, the batch is loaded anew without them, just as a replay will load it."""
        items, unwanted = [*request.items, *spares], set[int]()
        while found := places_without(unwanted, len(request.items), padding, len(spares)):
            try:
                batch, facts = self._load(replace(request, items=[items[place] for place in found[0]]))
            except _Unwanted as shown:
                unwanted.update(found[0][at] for at in shown.args[0])
            else:
                return batch, replace(facts, unwanted=tuple(unwanted))
        raise LedgerError(
            f"All samples of the batch have an excluded key, and so have the {len(spares)} that could replace them. "
            "Give keys= as a function of the index, so that the ledger can look further without loading."
        )

    def _load(self, request: Request) -> _Made:
        wants = self._is_wanted if self.excluded else None if request.wanted is None else request.wanted.__contains__
        try:
            with Notes([], wants) as self._notes:
                return self._load_noted(request)
        finally:
            self._notes.samples = []

    def _is_wanted(self, key: str) -> bool:
        return key not in self.excluded

    def _load_noted(self, request: Request) -> _Made:
        if request.repeats is not None and self.epoch is not None:
            self.epoch.put_in(request.repeats[0])
        epoch = None if self.epoch is None else self.epoch.now()
        self._drew = False
        if request.repeats is not None and request.repeats[2]:
            batch, facts = None, LoadFacts(dropped=tuple(range(len(request.items))))
        elif request.generators:
            with set_to(request.generators, GeneratorFinder(self.dataset, self.collate, False), request.items):
                batch, facts = self._collated(self._samples(request.items, request, None), request)
        elif request.seed is None:
            batch, facts = self._collated(self._samples(request.items, request, None), request)
        else:
            batch, facts = self._seeded(request, request.seed)
        facts.digest, facts.dataset_epoch, facts.is_none = self._digest(batch, request.hashing), epoch, batch is None
        return batch, facts

    def _digest(self, batch: Any, hashing: Hashing) -> int | None:
        if hashing == "whole":
            try:
                return digest_of(batch)
            except Exception as error:  # a batch may hold anything, and must not end the job
                pass_on_if_signalled(error)
                if not self._has_warned:
                    self._has_warned = True
                    warn(f"Some batches have only the small digest. {error}")
        return None if hashing is None else small_digest_of(batch)

    def forget_generators(self) -> None:
        """Look for the dataset's generators again at the next batch, since they may have been replaced."""
        self._finder = None

    def _samples(self, items: list[Any], request: Request, held: HeldGenerators | None) -> Any:
        if not request.marks:
            return self._look_up(items)
        before = generator_states(held)
        samples = self._look_up(items)
        self._drew |= generator_states(held) != before
        return samples

    def _look_up(self, items: list[Any]) -> Any:
        dataset, loaded = self.dataset, self._notes.samples
        if self.lookup == "list":
            return dataset[items]
        if self.lookup == "each" and (together := getattr(dataset, "__getitems__", None)):
            samples = together(items)
            loaded += [samples] * (len(items) == 1)  # of several, nothing shows which a note is for
            return samples
        first = len(loaded)
        for item in items:
            loaded.append(dataset[item])
        return loaded[first] if self.lookup == "one" else loaded[first:]

    def _collated(self, samples: Any, request: Request) -> _Made:
        count = len(request.items)
        is_list = self.lookup == "each" and type(samples) is list and len(samples) == count
        if is_list and request.repeats is not None:
            for at in request.repeats[1]:  # also if it can be read now
                samples[at] = None
        keys, each = self._keys(samples, count, is_list), [samples] if self.lookup == "one" else samples
        if request.spares is not None:
            self._require_wanted(keys)
        is_each = is_list or self.lookup == "one"
        sources = () if self.source_finder is None else sources_of(self.source_finder, each, count, is_each)
        marks = _marks(samples, keys, request.marks, is_list) if request.marks else ()
        prints = prints_of(samples, request.items) if request.prints and is_list else ()
        if is_list and self.collate is not default_collate:
            batch, facts = followed(self.collate, samples, self._matcher)
        else:
            batch, facts = self.collate(samples), LoadFacts()
            facts.dropped = tuple(range(count)) if batch is None else ()
        facts.keys, facts.prints = None if keys is None else encoded(without(keys, facts.dropped)), prints
        facts.sources = sources
        if any(marks):
            facts.marks, facts.marked, facts.drew = marks, len(marks) if is_list else count, self._drew
        return batch, facts

    def _require_wanted(self, keys: SampleKeys | None) -> None:
        if keys is None and not self._has_had_keys:
            raise LedgerError(
                f"exclude has the key {min(self.excluded)!r}, and the dataset has no keys. Pass keys= or key_of=, or "
                "call ledger.note for each sample."
            )
        self._has_had_keys = True
        if unwanted := unwanted_among(keys or (), self.excluded):
            raise _Unwanted(unwanted)

    def _keys(self, samples: Any, count: int, is_list: bool) -> SampleKeys | None:
        if self._notes.calls:
            if len(keys := noted_keys(self._notes, count)) != count:
                raise LedgerError(
                    f"The dataset loads a batch's {count} samples in one call, and ledger.note has named {len(keys)}. "
                    "Call it once for each sample, or once with a list that has an entry for each."
                )
            return keys
        if (finder := self.key_finder) is None:
            return None
        if is_list or self.lookup == "one":
            return finder.of_samples(samples if is_list else [samples])
        if len(keys := finder.of_batch(samples)) != count:
            raise LedgerError(
                f"The dataset puts the batch of {count} samples together itself, so key_of is given that, and it "
                f"returns {len(keys)} key(s). Let it return a list with an entry for each sample."
            )
        return keys

    def _seeded(self, request: Request, seed: int) -> _Made:
        if self._finder is None:  # not earlier, since a `worker_init_fn` may replace them
            self._finder = GeneratorFinder(self.dataset, self.collate)
        finder = self._finder if request.seeds_held else None
        held = finder.for_samples(request.items) if finder else None
        shared = get_worker_info() is None  # a worker's generators are nobody else's
        saved = generators.save_rng() if shared and self.seeds_globals else None
        saved_held = held.save() if shared and held is not None else None
        try:
            if request.positions is None:
                self._seed(seed, held)
                return self._collated(self._samples(request.items, request, held), request)
            samples = self._one_by_one(request, request.positions, seed, finder)
            self._seed(seeds.derive(seed, seeds.COLLATE, request.positions[0]), held)
            return self._collated(samples, request)
        finally:
            if held is not None and saved_held is not None:
                held.restore(saved_held)
            if saved is not None:
                generators.restore_rng(saved)

    def _seed(self, seed: int, held: HeldGenerators | None) -> None:
        if self.seeds_globals:
            generators.seed_all(seed)
        if held is not None:
            held.seed(seed)

    def _one_by_one(self, request: Request, positions: list[int], seed: int, finder: GeneratorFinder | None) -> Any:
        samples = []
        for item, position in zip(request.items, positions, strict=True):
            held = finder.for_samples([item]) if finder else None
            self._seed(seeds.derive(seed, seeds.SAMPLE, position), held)
            loaded = self._samples([item], request, held)
            if self.lookup == "one":
                return loaded
            if self.lookup == "list" or not isinstance(loaded, list) or len(loaded) != 1:
                raise LedgerError(
                    'seeding="sample" loads samples one by one, and this dataset puts whole batches together '
                    'itself. Use seeding="batch".'
                )
            samples.append(loaded[0])
        return samples


def _marks(samples: Any, keys: SampleKeys | None, count: int, is_list: bool) -> tuple[Mark, ...]:
    """They are taken before `collate_fn`, which may change the samples."""
    if not is_list:
        return (mark_of(samples, keys),)
    return tuple(mark_of(sample, keys and keys[at]) for at, sample in enumerate(samples[:count]))


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    if (own := torch.get_num_threads()) != count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if own != count:
            torch.set_num_threads(own)


@dataclass
class WorkerStart:
    """The workers' `worker_init_fn`, around the user's own."""

    dataset: Any
    users: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Users reach their dataset through this frozen object, which would otherwise give them `BatchDataset`.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users is not None:
            self.users(worker)


def as_it_is(loaded: Any) -> Any:
    return loaded
