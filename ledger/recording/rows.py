"""The frames that stand for one batch, and the values that are logged for it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from ledger import plain_data
from ledger.errors import CannotLog, warn
from ledger.format import details, extras, frames
from ledger.format.details import Details
from ledger.order.batches import BatchInfo, BatchRow, StreamPart, as_asked, in_order
from ledger.recording.values import Value, capture

T = TypeVar("T")


def encode_batch(batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
    encoded = _with_extras(frames.BATCH, batch, row, seq)
    facts = batch.facts
    is_as_asked = not (facts.dropped or facts.order) and batch.items is None
    has_draws = batch.draws or facts.places or facts.workers is not None
    has_names = facts.marks or facts.prints or facts.sources or batch.left_out
    if not is_as_asked or has_names or has_draws or facts.dataset_epoch is not None or not row.is_trained:
        return _encode_details(batch, row, seq) + encoded
    return encoded


def encode_skip(batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
    return _with_extras(frames.SKIP, batch, row, seq)


def values_for(batch: BatchInfo, values: Mapping[str, Any]) -> dict[str, Value]:
    facts = batch.facts
    if not facts.unmatched_rows:
        captured: dict[str, Value] = {}
        for name, value in values.items():
            try:
                captured[name] = capture(name, value, len(batch.indices), facts.dropped)
            except CannotLog as error:
                captured[name], captured[name + extras.BY_KEY] = _by_key(batch, name, value, error)
        return captured
    captured = {name: capture(name, value, facts.unmatched_rows) for name, value in values.items()}
    if any(value.per_sample for value in captured.values()):
        warn(
            "collate_fn sorts or drops samples, and the batch does not show which sample each row is. So only the mean "
            "of a value for each row is recorded. Give each sample its index, and let collate_fn pass that on."
        )
    return captured


def _by_key(batch: BatchInfo, name: str, value: Any, error: CannotLog) -> tuple[Value, Value]:
    """From one value for each key of the batch's packs: each pack's mean, and those. Raises `error` for all else."""
    keys = in_order(extras.decode_keys(batch.facts.keys or b"[]"), batch.facts.order)
    counts = np.array([len(key) if isinstance(key, list) else 1 for key in keys], np.int64)
    if not (len(counts) and counts.all()) or (batch.facts.order and batch.padding):
        raise error
    try:
        each = capture(name, value, int(counts.sum()))
    except CannotLog:
        raise error from None
    means = each._replace(convert=lambda numbers: np.add.reduceat(numbers, np.cumsum(counts) - counts) / counts)
    return means, each._replace(name=each.name + extras.BY_KEY.encode())


def as_recorded(batch: BatchInfo, value: Value) -> Value:
    """A value for each row of that batch, as it has to be written to fit the indices in the record."""
    facts = batch.facts
    if value.per_sample and facts.unmatched_rows:
        return value._replace(per_sample=False, convert=np.mean)
    if value.per_sample and facts.order and batch.padding:
        rows = in_order(as_asked(range(len(facts.order)), facts.order), batch.recorded_order())
        return value._replace(convert=lambda numbers: numbers[rows])
    return value


def _with_extras(kind: int, batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
    facts = batch.facts
    if facts.keys is None and batch.stream is None:
        return _encode(kind, batch, row, seq)
    stream, keys = batch.stream, facts.keys
    if keys is not None and facts.order and kind == frames.BATCH:
        keys = extras.encode_keys(in_order(extras.decode_keys(keys), batch.recorded_order()))
    encoded = _encode(kind, batch, row, seq, extras.encode(keys, stream.checks if stream else None))
    return _encode_bookmarks(stream, row) + encoded if stream and stream.bookmarks else encoded


def _encode_details(batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
    fields = row.epoch, row.step, row.rank, row.serial, seq
    return frames.encode(frames.DETAILS, 0, fields, details.encode(_details_of(batch, not row.is_trained)))


def _encode_bookmarks(stream: StreamPart, row: BatchRow) -> bytes:
    place = row.epoch, row.step, row.rank, row.serial, row.pass_number
    return b"".join(
        frames.encode(frames.BOOKMARK, 0, (*place, batches, starts), text) for batches, starts, text in stream.bookmarks
    )


def _details_of(batch: BatchInfo, untrained: bool) -> Details:
    facts = batch.facts
    try:
        items = None if batch.items is None else plain_data.to_json(batch.items.tolist())
    except TypeError:
        items = []
    found = Details(facts.dataset_epoch, items=items, untrained=untrained, order=batch.recorded_order())
    if batch.draws:
        found = replace(found, draws=batch.draws)
    if facts.places or facts.workers is not None:
        found = replace(found, places=facts.places, tables=facts.tables, workers=facts.workers)
    if facts.marks:
        found = replace(found, marked=tuple(batch.indices[: facts.marked].tolist()), marks=facts.marks, drew=facts.drew)
    if facts.prints or facts.sources or batch.left_out:
        prints, sources = _as_in_row(batch, facts.prints), _as_in_row(batch, facts.sources)
        found = replace(found, prints=prints, sources=sources, left_out=batch.left_out)
    if not facts.dropped:
        return found
    asked = {
        "asked": tuple(batch.indices.tolist()),
        "positions": tuple(batch.positions.tolist()),
        "padding": batch.padding,
    }
    return replace(found, dropped=facts.dropped, filtered=facts.filtered, is_none=facts.is_none, **asked)


def _as_in_row(batch: BatchInfo, asked: Sequence[T]) -> tuple[T, ...]:
    received = [one for place, one in enumerate(asked) if place not in batch.facts.dropped]
    return tuple(in_order(received, batch.recorded_order())) if asked else ()


def _encode(kind: int, batch: BatchInfo, row: BatchRow, seq: int, more: bytes = b"") -> bytes:
    """The frame of a batch or of a skip."""
    facts = batch.facts
    flags, position = frames.ENDS_PASS * row.ends_pass | frames.FAILED * batch.failed, batch.positions.item(0)
    if facts.dropped and kind == frames.BATCH:
        flags, batch = flags | frames.HAS_DROPPED, batch.received()
    elif not len(batch.indices):  # a watched sampler may give an empty batch, and only this flag admits one
        flags |= frames.HAS_DROPPED
    indices, positions = batch.indices, batch.positions
    if facts.order and kind == frames.BATCH:
        order = np.array(batch.recorded_order())
        indices, positions = indices[order], positions[order] if batch.per_sample else positions
    values, load_seed, digest = indices.tobytes(), batch.load_seed, facts.digest
    if row.ends_step and (kind == frames.BATCH or batch.failed):  # a skipped batch is part of no step
        flags |= frames.ENDS_STEP
    if load_seed is not None:
        flags |= frames.SEEDED
    if digest is not None:
        flags |= frames.HAS_DIGEST
    if batch.per_sample:
        flags |= frames.HAS_POSITIONS
        values += positions.tobytes()
    if more:
        flags |= frames.HAS_EXTRAS
        values += more
    # The layout's `pack` is called with each field spelled out, since this runs for every batch.
    fixed = frames.BATCH_LAYOUT.pack(
        kind, flags, 0, len(values) >> 3,
        row.epoch, row.step, batch.number, row.rank, batch.padding, row.seed, row.pass_number,
        position, row.serial, seq, row.world_size, load_seed or 0, digest or 0,
    )  # fmt: skip
    return frames.enclose(fixed + values)
