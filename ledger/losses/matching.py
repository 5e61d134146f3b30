"""Which sample each element of a loss belongs to. That is certain only where the targets are an array of the batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ledger.arrays import Floats, Ints
from ledger.format.unmatched import Why
from ledger.losses.glimpse import POSITIONS, Glimpse
from ledger.losses.graph import NoLosses


class Arrived(NamedTuple):
    """`Elements` on the CPU, each flat. If they are `thinned`, the losses are sums for whole rows."""

    losses: Floats
    targets: np.ndarray
    counted: np.ndarray | None
    are_classes: bool
    is_thinned: bool


class Shape(NamedTuple):
    """What the record says about a batch's samples."""

    pieces: list[int]
    """For each sample: how many keys it has if it is a pack, and otherwise 1."""
    lengths: Sequence[Sequence[int]] | None = None
    """The tokens of each of those, if an integration knows them."""


class SampleLosses(NamedTuple):
    """The mean loss of each sample, which is 0 if it has no label."""

    losses: Floats
    tokens: Floats | None
    by_key: Floats | None
    path: Any
    """Of the batch's array that has the targets."""
    targets: np.ndarray
    """With a line for each sample, or one for all."""


def match(arrived: Arrived, glimpse: Glimpse, shape: Shape) -> SampleLosses:
    count, (losses, targets, counted, _, _) = len(shape.pieces), arrived
    for path, field in (glimpse.thinned if arrived.is_thinned else glimpse.whole).items():
        is_one_each = len(losses) == count
        if is_one_each and len(field) == count and field.size == len(targets):
            if _are_equal(field.reshape(-1), targets, None if arrived.is_thinned else counted):
                is_sum = arrived.is_thinned and counted is not None
                return SampleLosses(_mean(losses, counted) if is_sum else losses, None, None, path, field)
        elif not arrived.is_thinned:
            for lines, columns, order in _alignments(field, arrived, count):
                means, tokens, by_key = _by_sample(arrived, order, _owners(lines, glimpse, shape)[:, columns], shape)
                are_tokens = arrived.are_classes and field.ndim <= 2
                return SampleLosses(means, tokens if are_tokens else None, by_key, path, lines)
    raise NoLosses(Why.UNMATCHED)


def _are_equal(field: np.ndarray, targets: np.ndarray, counted: np.ndarray | None) -> bool:
    if field.dtype == targets.dtype and field.tobytes() == targets.tobytes():
        return True
    with np.errstate(all="ignore"):
        is_same = field.astype(targets.dtype, copy=False) == targets
    return bool(is_same.all() or (counted is not None and counted.any() and is_same[counted != 0].all()))


def _alignments(field: np.ndarray, arrived: Arrived, count: int) -> Iterator[tuple[np.ndarray, slice, Ints]]:
    """The field with a line for each sample or one for all, those of its columns that are targets, and the elements
    that stand there. Targets are often shifted by one token, padded at their end, or behind a prompt's tokens."""
    size, places = len(arrived.targets), np.arange(len(arrived.targets))
    layouts = []
    if len(field) in (count, 1) and not size % len(field):
        layouts.append((field.reshape(len(field), -1), places.reshape(len(field), -1)))
    if field.ndim == 2 and count in field.shape and not size % count:  # with time as the first dimension
        layouts.append((field if len(field) == count else field.T, places.reshape(-1, count).T))
    for lines, elements in layouts:
        more = lines.shape[1] - elements.shape[1]
        for shift in dict.fromkeys([1, 0, more + 1] if arrived.are_classes and more < 2 else [0] * (not more)):
            low, high = max(0, -shift), min(elements.shape[1], lines.shape[1] - shift)
            inside, columns = elements[:, low:high], slice(low + shift, high + shift)
            counted, has_all = None, inside.size == size
            if arrived.counted is not None:
                counted = arrived.counted[inside]
                has_all = np.count_nonzero(counted) == np.count_nonzero(arrived.counted)
            if has_all and _are_equal(lines[:, columns], arrived.targets[inside], counted):
                yield lines, columns, inside


def _owners(lines: np.ndarray, glimpse: Glimpse, shape: Shape) -> Ints:
    """For each place of those lines, its piece. If only its sample is known, that is less than 0: -1 for the first."""
    is_line_each = len(lines) == len(shape.pieces)
    per_line = shape.pieces if is_line_each else [sum(shape.pieces)]
    if max(per_line) > 1 and (starts := _starts(lines, glimpse, shape, per_line)) is not None:
        return np.subtract(np.cumsum(starts, dtype=np.int64), 1).reshape(lines.shape)
    if not is_line_each:
        raise NoLosses(Why.UNMATCHED)
    return np.broadcast_to(-1 - np.arange(len(lines))[:, None], lines.shape)


def _starts(lines: np.ndarray, glimpse: Glimpse, shape: Shape, per_line: list[int]) -> np.ndarray | None:
    """Whether a piece begins at each place."""
    if shape.lengths is not None:
        starts = np.zeros(lines.shape, bool)
        packs = shape.lengths if len(lines) > 1 else [[length for pack in shape.lengths for length in pack]]
        for line, lengths in zip(starts, packs, strict=True):
            if sum(lengths) > len(line):
                return None
            line[np.cumsum([0, *lengths[:-1]])] = True
        return starts
    positions = next((field for path, field in glimpse.whole.items() if path[-1:] == (POSITIONS,)), None)
    if positions is None or positions.shape != lines.shape:
        return None
    starts = positions == 0
    is_surplus = np.cumsum(starts, 1) > np.array(per_line)[:, None]
    # Padding at a line's end has the position 0 too.
    is_sound = (starts.sum(1) >= per_line).all() and starts[:, 0].all() and starts[is_surplus].all()
    return starts & ~is_surplus if is_sound else None


@np.errstate(all="ignore")
def _by_sample(arrived: Arrived, elements: Ints, owners: Ints, shape: Shape) -> tuple[Floats, Floats, Floats | None]:
    weights = np.ones(elements.size) if arrived.counted is None else arrived.counted[elements].reshape(-1)
    losses = np.where(weights != 0, arrived.losses[elements].reshape(-1), 0) * weights
    by_key, owners, count = None, owners.reshape(-1), len(shape.pieces)
    owners, size = (-1 - owners, count) if owners[0] < 0 else (owners, sum(shape.pieces))
    sums, totals, tokens = (np.bincount(owners, values, size) for values in (losses, weights, weights != 0))
    if size > count:
        # A 0 for a piece without labels would hide a high loss on the rest of its document.
        by_key = np.where(tokens > 0, _mean(sums, totals), _mean(sums.sum(), totals.sum()))
        firsts = np.cumsum([0, *shape.pieces[:-1]])
        sums, totals, tokens = (np.add.reduceat(values, firsts) for values in (sums, totals, tokens))
    return _mean(sums, totals), tokens.astype(float), by_key


@np.errstate(all="ignore")
def _mean(sums: Any, counts: Any) -> Floats:
    return np.asarray(sums / np.where(counts, counts, 1), np.float64)
