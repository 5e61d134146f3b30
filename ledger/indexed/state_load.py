"""One load of a state, for a dataset with indices."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from ledger.arrays import Ints
from ledger.errors import Damaged, DataChanged, LedgerError
from ledger.format.attempts import Change
from ledger.indexed import adapting, samples_so_far
from ledger.indexed.order_check import Recent, compare_with_record
from ledger.indexed.plan import IndexedPlan
from ledger.indexed.restoring import SamplerRestorer
from ledger.indexed.sample_check import Marked, SampleCheck, draws_in, marked_in
from ledger.indexed.setup import IndexedSetup
from ledger.order.rest import Had
from ledger.resume import compatibility
from ledger.resume.load_request import LoadRequest, refusing_changes
from ledger.resume.resumer import Resumption
from ledger.samplers.running.reader import Draws

_UNCHECKED = (
    "The sampler splits itself, and this run has no record of the batches before the state, so its order "
    "could not be checked. The resume is exact only if the sampler gives what it gave then."
)


class IndexedStateLoad:
    """Each rank gets from the record what a state cannot hold, restores its sampler, and has its order checked."""

    def __init__(
        self, load: LoadRequest, setup: IndexedSetup, plan: IndexedPlan, sample_check: SampleCheck | None
    ) -> None:
        self._load, self._setup, self._plan, self._sample_check = load, setup, plan, sample_check
        self._saved, self._is_within = load.saved, load.cursor.phase == "under way"
        self._is_drawn_by_job = bool(load.saved.sampler_run and load.saved.sampler_run.draws)
        self._restorer = SamplerRestorer(setup, plan)
        self._marked: list[Marked] = []
        self._other_samples: str | None = None
        """For a loader that adapts: a sentence, if the indices that the epoch has had are other samples now."""

    def exact(self) -> Resumption:
        load, saved, setup = self._load, self._saved, self._setup
        setup.is_changed_in_place |= bool(saved.has_changed)
        setup.adapter.begin_load()
        self._marked, self._restorer.own_draws = self._marks(), self._own_draws()
        if setup.adapts:
            self._other_samples = load.ask(self._find_other_samples, lambda found: next(filter(None, found), None))
        is_expected = bool(saved.has_changed) and (load.may_wait or not self._is_within)
        had_at_change = self._had_at_change(is_expected) if saved.rest and saved.rest.leaves_out else None
        made: list[Resumption] = []

        def offer() -> tuple[int, Recent]:
            with refusing_changes(setup, is_expected):
                setup.adapter.check_mixture(saved.mixture or None)
                compatibility.check(saved, load.present)
            with refusing_changes(setup, self._may_not_repeat):
                resumption, recent = self._restorer.resumption(saved, load.present, had_at_change)
            made.append(resumption)
            if recent:
                load.flush()
            return setup.shard.rank, recent

        def decide(offers: Sequence[tuple[int, Recent]]) -> list[str]:
            with refusing_changes(setup, self._may_not_repeat):
                return [_UNCHECKED] if offers[0][1] and not compare_with_record(load, offers) else []

        warnings = load.ask_if_unchanged(offer, decide)
        resumption = made[0]._replace(warnings=[*made[0].warnings, *warnings])
        if self._other_samples is not None:
            resumption = adapting.with_other_samples(resumption, self._other_samples)
        return self._finished(resumption, has_other_exclusions=saved.shape.excluded != load.present.shape.excluded)

    def adapted(self, change: DataChanged) -> Resumption:
        load, saved = self._load, self._saved
        if not (saved.has_changed and load.may_wait and self._is_within):
            return self._finished(adapting.adapt(load, self._restorer, self._other_samples is not None), True)
        place = dataclasses.replace(saved.place, phase="done", order=None, next_order=None)
        ended = dataclasses.replace(load, saved=dataclasses.replace(saved, place=place, rest=UNSET))
        resumption = adapting.adapt(ended, self._restorer, False)
        return self._finished(resumption._replace(cursor=load.cursor, warnings=(), is_provisional=True), True)

    @property
    def _may_not_repeat(self) -> bool:
        """Under seeding="off", a sampler that draws between the model's draws, or shuffles its last order, may not come
        to the saved order again. The epoch then goes on with the samples that it has not had."""
        is_drawn = self._is_drawn_by_job or not self._setup.adapter.each_once
        return bool(self._saved.ordering and self._saved.ordering.as_plain) and is_drawn

    def _finished(self, resumption: Resumption, has_other_exclusions: bool) -> Resumption:
        """Add what an exact and an adapted resume both need."""
        warnings = list(resumption.warnings)
        if self._saved.shape.excluded and has_other_exclusions:
            excluded = self._setup.adapter.excluded, self._setup.options.drawn_keys.excluded
            warnings += self._load.ask(
                lambda: None, lambda _: _dropped_exclusions(self._load, *excluded, resumption.change)
            )

        def adopt() -> None:
            resumption.adopt()
            if self._marked and self._sample_check is not None and not self._setup.adapts:
                self._plan.check_dataset = partial(_require_same_samples, self._sample_check, self._marked, self._setup)

        return resumption._replace(warnings=warnings, adopt=adopt)

    # What only the record has.

    def _marks(self) -> list[Marked]:
        """This rank's marked samples of the saved pass, if only content can show that the indices are those samples.

        A job that rolls back has the dataset that it had.
        """
        load, setup = self._load, self._setup
        if load.is_rollback or not self._is_within:
            return []

        def offer() -> int | None:
            keys_vouch = self._saved.keys is not None and setup.keys is not None
            return None if self._sample_check is None or keys_vouch else setup.shard.rank

        def decide(ranks: list[Any]) -> list[list[Marked]]:
            if None in ranks or (history := load.history()) is None:
                return [[] for _ in ranks]
            return marked_in(history, history.ancestors[-1].attempt, load.cursor, ranks)

        return [Marked(*fields) for fields in load.ask(offer, decide, for_each=True)]

    def _find_other_samples(self) -> str | None:
        check = self._sample_check
        return None if check is None else check.other_samples(self._marked, self._setup.adapter.excluded)

    def _own_draws(self) -> Draws | None:
        """Where each rank's sampler drew from that rank's generators: how those stood."""
        load, shape, shard = self._load, self._saved.shape, self._setup.shard
        if not (shape.splits_itself and self._is_within and self._is_drawn_by_job):
            return None

        def offer() -> int:
            load.flush()
            return shard.rank

        def decide(ranks: list[int]) -> list[Draws | None]:
            found = {} if (history := load.history()) is None else draws_in(history, load.cursor)
            if shape.world_size == shard.world_size and (lacking := sorted(set(ranks) - set(found))):
                raise LedgerError(
                    f"Only the record says how the generators of rank {lacking[0]} stood when epoch "
                    f"{load.cursor.epoch} began, and this run lacks that. Record to the directory of the run that "
                    f"saved the state, or {samples_so_far.BETWEEN_EPOCHS}."
                )
            return [found.get(rank) for rank in ranks]

        return cast(Draws | None, load.ask(offer, decide, for_each=True))

    def _had_at_change(self, is_expected: bool) -> Had:
        """The samples that the saved epoch had had when its data changed. The state's position counts without them."""
        load, rest = self._load, self._saved.rest
        assert rest
        cursor = replace(load.cursor, serial=rest.serial, batches_skipped=rest.skips, batch=rest.batch)

        def offer() -> None:
            with refusing_changes(self._setup, is_expected):
                compatibility.check(self._saved, load.present)
            load.flush()

        def decide(_: object) -> str:
            return Had.of(samples_so_far.samples_had(load.history(), cursor, load.attempt, None)).to_text()

        return Had.from_text(load.ask_if_unchanged(offer, decide), load.present.dataset_length)


def _require_same_samples(check: SampleCheck, marked: list[Marked], setup: IndexedSetup) -> None:
    if found := check.other_samples(marked, setup.adapter.excluded):
        raise LedgerError(
            f"{found} Its files may be in another order, as those of os.listdir can be, or have other content. Use "
            'the dataset as it was. If the change is meant, record with resume="adapt".'
        )


def _dropped_exclusions(load: LoadRequest, excluded: Ints, keys: frozenset[str], change: Change | None) -> list[str]:
    """On rank 0: warn of samples that the state excluded and this loader does not. A state has only their hash."""
    remedy = "Unless that is meant, pass the earlier ones to exclude= too."
    with suppress(Damaged):  # the record only checks a resume, so its loss does not stop one
        if (history := load.history()) is not None:
            earlier, datasets = history.excluded(history.ancestors[-1].attempt), history.datasets
            if change is not None and not change.keeps_indices:
                earlier = datasets.translate(earlier, datasets.present, adapting.numbering_of(load.attempt))
            back = np.setdiff1d(earlier[earlier >= 0], excluded).tolist()
            back = sorted(set(history.excluded_keys(history.ancestors[-1].attempt)) - keys) or back
            found = f"{len(back)} sample(s) that were excluded are trained on again, such as {back[:8]}."
            return [f"{found} {remedy}"] if back else []
    if excluded.size or keys:
        return []
    return [f"The state was saved with exclude=, and this loader excludes nothing. {remedy}"]
