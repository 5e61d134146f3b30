"""`resume="adapt"`: going on from a state that the present data or order does not fit. All ranks do it together.

Between two epochs the new data simply starts. Within one, a sampler that gives each sample once goes through its new
order without the samples that the record shows the epoch to have had. Any other goes on from the same position.

A sampler counts as giving each sample once if no index comes twice in its new order, except to fill up the last batch.
For a batch sampler that splits itself, the new position is worked out from the mean size of its batches.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt, Change
from ledger.format.states import SavedMixture, SavedRest, State
from ledger.indexed.restoring import DESCRIPTION_LENGTH, SamplerRestorer
from ledger.indexed.samples_so_far import BETWEEN_EPOCHS, count_had, samples_had
from ledger.indexed.setup import IndexedSetup
from ledger.order.batches import Order
from ledger.order.cursor import Cursor
from ledger.order.rest import Had, Rest
from ledger.order.sequential import SelfSplitOrder
from ledger.reading.scan.datasets import Numbering
from ledger.reading.scan.history import History
from ledger.reading.scan.key_matching import starts_with
from ledger.resume import compatibility
from ledger.resume.load_request import LoadRequest
from ledger.resume.resumer import Resumption
from ledger.samplers.adapter import PassKey
from ledger.samplers.mixture import MixtureAdapter
from ledger.samples.fingerprint import begins_as
from ledger.samples.keys import keys_of


class _RankView(NamedTuple):
    """What a rank can tell without the record. Rank 0 goes by what holds on all."""

    seems_to_have_grown: bool
    has_saved_paths: bool
    """Whether the dataset's files are those that the state has as its keys."""
    gives_once: bool
    gives_all: bool
    """Whether the sampler splits itself, and yet gives this rank every index."""


class _Finding(NamedTuple):
    """What rank 0 makes of the ranks' offers and the record."""

    keeps_indices: bool
    had: str | None
    """The samples to leave out, unless the epoch is over or goes on from the same position."""
    sentence: str
    samples_had: int | None = None
    """How many samples the epoch has had, if it goes on from the same position and batch sizes do not tell."""


def with_other_samples(resumption: Resumption, finding: str) -> Resumption:
    """Go on where the state is, in a dataset that differs only in what its indices give."""
    cursor = resumption.cursor
    what = (
        f"{finding} Epoch {cursor.epoch} goes on from the same position. Without keys nothing says which samples it "
        "has had, so some may come twice and others not at all."
    )
    change = Change(what, keeps_indices=False, within_pass=cursor.passes, ends_pass=False)
    return resumption._replace(change=change, warnings=[what, *resumption.warnings])


def adapt(load: LoadRequest, restorer: SamplerRestorer, has_other_samples: bool) -> Resumption:
    """Work out how to go on from the state with the present data. Nothing changes until the result is adopted.

    `has_other_samples` says that the indices which the epoch has had no longer give what they gave.
    """
    saved, present, cursor, setup = load.saved, load.present, load.cursor, restorer.setup
    if cursor.next_order or (cursor.order and cursor.phase != "done"):
        raise LedgerError(
            "The data or its order has changed, so the batch numbers of the state's set_order would name other "
            "samples. Finish that pass on the earlier data."
        )
    if saved.mixture and isinstance(setup.adapter, MixtureAdapter):
        return _mixed_anew(load, restorer, setup.adapter, saved.mixture)
    is_within = cursor.phase == "under way"
    is_new_dataset = has_other_samples or compatibility.is_other_dataset(saved, present)
    adapter, keys = setup.adapter, list[PassKey]()

    def offer() -> _RankView:
        keys.append(key := restorer.key_of(saved))
        with suppress(LedgerError):  # the sampler is brought as near to the state as it comes
            restorer.restore(_without_sampler_state(saved) if is_new_dataset else saved, cursor, key)
        load.flush()
        once = adapter.samples_given_once(key) if is_within else None
        has_grown = is_new_dataset and not has_other_samples and _has_only_grown(setup, saved)
        return _RankView(
            seems_to_have_grown=not is_new_dataset or has_grown,
            has_saved_paths=is_new_dataset and _has_paths_of(setup, saved),
            gives_once=once is not None,
            gives_all=once == present.dataset_length and present.shape.splits_itself,
        )

    def decide(offers: Sequence[_RankView]) -> _Finding:
        return _find(load, is_new_dataset, _RankView(*map(all, zip(*offers, strict=True))))

    found = _Finding(*load.ask(offer, decide))
    key = keys[0]
    rest: SavedRest | None = None
    had = None if found.had is None else Had.from_text(found.had, present.dataset_length)
    if is_within:
        batches = None
        if had is not None and present.shape.splits_itself:
            own = adapter.order(key._replace(rest=Rest(had)))
            assert isinstance(own, SelfSplitOrder)
            batches = load.ask(lambda: sum(1 for _ in own.unfiltered(0)), max)
        order = adapter.order(key._replace(rest=None if had is None else Rest(had, batches)))
        position = 0 if had is not None else _same_position(load, order, found.samples_had)
        rest = SavedRest(cursor.serial, cursor.batches_skipped, cursor.batch, position, had is not None, batches)
        cursor = _moved(cursor, order, position)
    state = load.adapted_state(
        compatibility.on_shape(cursor, saved.shape, present.shape),
        sampler=adapter.describe(key.epoch)[:DESCRIPTION_LENGTH],
        sampler_run=UNSET,
        mixture=adapter.saved_mixture(key, cursor) or UNSET,
        ordering=saved.ordering,
        rest=rest if rest is not None and cursor.phase == "under way" else UNSET,
    )
    resumption, _ = restorer.resumption(state, present, had)
    what = f"{found.sentence} {_what_follows(cursor, is_within, had is not None, present)}"
    return _with_change(resumption, load, what, found.keeps_indices)


def _with_change(resumption: Resumption, load: LoadRequest, what: str, keeps_indices: bool) -> Resumption:
    """Say what has changed, in the attempt and in a warning."""
    cursor, is_within = resumption.cursor, load.cursor.phase == "under way"
    change = Change(
        what,
        keeps_indices=keeps_indices,
        within_pass=cursor.passes if is_within else None,
        ends_pass=is_within and cursor.phase == "done",
    )
    warning = " ".join([what, *compatibility.other_step_count(load.saved, load.present)])
    return resumption._replace(warnings=[warning, *resumption.warnings], change=change)


def _mixed_anew(
    load: LoadRequest, restorer: SamplerRestorer, adapter: MixtureAdapter, earlier: SavedMixture
) -> Resumption:
    """The state says where each source stands, so the record is not needed."""
    saved, present = load.saved, load.present
    if saved.dataset_length == present.dataset_length and adapter.has_sources_of(earlier):
        compatibility.check(saved, present)  # no weight is at fault for a source with other samples
    mixture, cursor, sentence = adapter.adapted(earlier, load.cursor)
    cursor = compatibility.on_shape(cursor, saved.shape, present.shape)
    resumption, _ = restorer.resumption(load.adapted_state(cursor, mixture=mixture, ordering=saved.ordering), present)
    before, after = ([(source.name, source.length) for source in each.sources] for each in (earlier, mixture))
    return _with_change(resumption, load, sentence, keeps_indices=after[: len(before)] == before)


def _without_sampler_state(saved: State) -> State:
    """That may hold an order of the earlier data."""
    return dataclasses.replace(saved, sampler_run=UNSET, sampler_progress=UNSET)


def _has_only_grown(setup: IndexedSetup, saved: State) -> bool:
    """Whether the dataset seems, without its keys, to begin with the saved one."""
    return begins_as(setup.options.dataset, saved.dataset_length, saved.subset, saved.rows or None)


def _has_paths_of(setup: IndexedSetup, saved: State) -> bool:
    """Whether the state's keys are this dataset's paths, although the loader now has `keys=`."""
    found = keys_of(setup.options.dataset, None) if saved.keys and setup.keys and setup.keys.given else None
    return found is not None and found.fingerprint == saved.keys


def numbering_of(attempt: Attempt) -> Numbering:
    """That of an attempt which no history has yet."""
    return dataclasses.replace(Numbering.of([attempt]), first_attempt=-1)


def _keeps_indices(history: History | None, present: Attempt, seems_to_have_grown: bool) -> bool:
    """Whether each sample of that history's dataset has the same index in the present one. Keys decide that."""
    old = None if history is None else history.datasets.keys(history.datasets.present)
    if history is None or old is None or len(old) != history.dataset_length or present.keys_file is None:
        return seems_to_have_grown
    return starts_with(history.column(present.keys_file), old)


def _find(load: LoadRequest, is_new_dataset: bool, survey: _RankView) -> _Finding:
    """On rank 0: say what has changed, and read from the record which samples the epoch has had."""
    saved, present, history, cursor = load.saved, load.present, load.history(), load.cursor
    is_same = not is_new_dataset or survey.has_saved_paths
    keeps_indices, numbering = is_same or _keeps_indices(history, load.attempt, survey.seems_to_have_grown), None
    sentence = _what_changed(saved, present, is_new_dataset)
    if survey.has_saved_paths:
        sentence = "The dataset has the same files, under other keys."
    elif not keeps_indices:
        numbering = numbering_of(load.attempt)
        if history is not None and history.datasets.present.keys_file and numbering.keys_file:
            sentence += _by_their_keys(history, numbering, needs_them=survey.gives_once)
    elif is_new_dataset and not (saved.keys and present.keys):
        sentence += " Without keys, it is taken to have grown at its end."
    if not survey.gives_once:
        has_sizes = saved.shape.batch_size and present.shape.batch_size
        if cursor.phase != "under way" or has_sizes or _keeps_position(saved, present):
            return _Finding(keeps_indices, None, sentence)
        if (count := count_had(history, cursor)) is None:
            raise LedgerError(
                f"{sentence} Only the record says how many samples epoch {cursor.epoch} has had, and it lacks some "
                "of them. Resume into the run that saved the state, from a state before any gap in it, or "
                f"{BETWEEN_EPOCHS}."
            )
        return _Finding(keeps_indices, None, sentence, count)
    if survey.gives_all or saved.parts or present.parts or (saved.ranks_differ and saved.shape.splits_itself):
        raise LedgerError(
            f"{sentence} Every rank's sampler gives all the indices, or the ranks' lists of samples differ. "
            f"So an index may not say which sample was had. Finish the epoch as it began, or "
            f"{BETWEEN_EPOCHS}."
        )
    had = samples_had(history, cursor, load.attempt, numbering)
    return _Finding(keeps_indices, Had.of(had).to_text(), sentence)


def _by_their_keys(history: History, numbering: Numbering, needs_them: bool) -> str:
    """A sentence on how many samples are new and gone. With `needs_them`, keys of another kind are refused."""
    before = history.datasets.present
    kept = np.count_nonzero(history.datasets.translate(np.arange(before.length), before, numbering) >= 0)
    if needs_them and not kept and before.keys_given != numbering.keys_given:
        raise LedgerError(
            "One dataset has keys=, the other has the paths that were found in it, and no key is in both. Keep the "
            "kind of keys, or change them first: resume once with the earlier files and keys=, train a step and save."
        )
    new, gone = (
        f"{count:,} {'is' if count == 1 else 'are'}" for count in (numbering.length - kept, before.length - kept)
    )
    return f" By their keys, {new} new and {gone} gone."


def _what_changed(saved: State, present: State, is_new_dataset: bool) -> str:
    if is_new_dataset:
        if saved.dataset_length == present.dataset_length:
            return f"The dataset's {saved.dataset_length:,} samples are not the same, or not in the same order."
        return f"The dataset had {saved.dataset_length:,} samples, and now has {present.dataset_length:,}."
    splits_itself = saved.shape.splits_itself or present.shape.splits_itself
    if splits_itself and saved.shape.batching() != present.shape.batching():
        return f"The job had {saved.shape.batching()}, and now has {present.shape.batching()}."
    if saved.sampler != present.sampler:
        return f"The sampler was {saved.sampler}, and now is {present.sampler}."
    return "The sampler gives another order than it did."


def _what_follows(cursor: Cursor, is_within: bool, leaves_out: bool, present: State) -> str:
    if not is_within:
        return f"The new data starts with epoch {cursor.epoch + (cursor.phase == 'done')}."
    if cursor.phase == "done":
        return f"That leaves nothing of epoch {cursor.epoch}."
    if not leaves_out:
        same = f"Epoch {cursor.epoch} goes on from the same position, in the new order."
        return f"{same} The sampler repeats samples, so the ledger does not see to it that each comes once."
    rest = f"Epoch {cursor.epoch} goes on with the samples that it has not had."
    thinned = "They keep their places in the batch sampler's batches, so those are shorter."
    return rest if present.shape.batch_size else f"{rest} {thinned}"


def _counts_from_start(saved: State) -> bool:
    return not (saved.rest and saved.rest.leaves_out)


def _keeps_position(saved: State, present: State) -> bool:
    """Whether the saved position and the new one both count samples from the start of a shared order."""
    return _counts_from_start(saved) and not (saved.shape.splits_itself or present.shape.splits_itself)


def _same_position(load: LoadRequest, order: Order, count: int | None) -> int:
    """The position in the new order that is as far in as the epoch has come: `count` samples, if that is known."""
    saved, was, now, cursor = load.saved, load.saved.shape, load.present.shape, load.cursor
    if _keeps_position(saved, load.present):
        return cursor.position
    had = cursor.position if was.splits_itself and _counts_from_start(saved) else cursor.batch
    if count is None:
        assert was.batch_size
        assert now.batch_size
        rounds = had * was.world_size * was.batch_size // (now.world_size * now.batch_size)
    else:
        samples, batches = load.ask(lambda: _size_of_start(order, max(had, 1)), _totals)
        rounds = count * batches // max(samples * now.world_size, 1)
    if isinstance(order, SelfSplitOrder) or not rounds:
        return rounds
    last = order.pick({rounds - 1}).get(rounds - 1)
    return 2**61 if last is None else last.end


def _size_of_start(order: Order, batches: int) -> tuple[int, int]:
    """The samples in this rank's first batches, and how many batches those are. A short last one is not typical."""
    start = order.pick(range(batches))
    sizes = [len(batch.indices) - batch.padding for number, batch in start.items() if not (number and batch.last)]
    return sum(sizes), len(sizes)


def _totals(offers: Sequence[Sequence[int]]) -> list[int]:
    return [sum(column) for column in zip(*offers, strict=True)]


def _moved(cursor: Cursor, order: Order, position: int) -> Cursor:
    """The cursor at that position of the new order, or at the epoch's end if the order is shorter."""
    if (fingerprint := order.fingerprint_at(position)) is None:
        return replace(cursor, phase="done")
    return replace(cursor, position=position, fingerprint=fingerprint)
