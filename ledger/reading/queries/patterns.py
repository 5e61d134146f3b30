"""Turning ranges of numbers, and patterns of keys, into the samples that they name."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LIMIT, LedgerError, warn
from ledger.format.tables import BATCHES
from ledger.reading.numbers.flat import Flat
from ledger.reading.numbers.index_set import IndexSet
from ledger.reading.queries.wanted import Samples, as_list
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import all_keys, key_columns, numbers_of

_MOST_LISTED = 100_000
"""Of a longer range, only the numbers that were received are named."""
_MOST_NAMED = 5_000_000
_MOST_PATTERNS = 64
"""A list with more is one of keys, such as URLs."""


def range_in(text: str) -> range | None:
    """From a slice such as `10:20`, `10:` or `:20`."""
    match = re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", text)
    return range(int(match[1] or 0), int(match[2] or LIMIT)) if match else None


def expanded(history: History, samples: Samples, superseded: bool = False, reads_ranges: bool = False) -> list[Any]:
    """As `as_list`, with each range and pattern replaced by its samples. With `reads_ranges`, text may be a range."""
    given = [samples] if isinstance(samples, range) else as_list(history, samples)
    typed = [] if isinstance(samples, pa.Table | pa.Array | pa.ChunkedArray) else given
    texts = [text for text in typed if isinstance(text, str) and text.encode(errors="replace").decode() == text]
    patterns = {text for text in texts if "*" in text or "?" in text}
    patterns = patterns if history.has_keys and len(patterns) <= _MOST_PATTERNS else set()
    ranges = {text: numbers for text in texts if reads_ranges and (numbers := range_in(text)) is not None}
    keys = _keys_among(history, [*patterns, *ranges], superseded)
    matches = _matches(history, patterns - keys, superseded)
    found: list[Any] = []
    for sample in given:
        if not isinstance(sample, str):
            found += _numbers(history, sample, superseded) if isinstance(sample, range) else [sample]
        elif sample in keys or sample not in ranges:
            found += matches.get(sample, [sample])
        elif ranges[sample]:
            found += _numbers(history, ranges[sample], superseded)
        else:
            raise LedgerError(f"{sample} is no key, and as a range it is empty: A:B is A up to but not including B.")
    return found


def _batches(history: History, columns: list[str], superseded: bool) -> Iterator[pa.Table]:
    return (rows for task in history.tasks(BATCHES, columns=columns, superseded=superseded) for rows in task.read())


def _recorded_keys(history: History, superseded: bool) -> Iterator[pa.Array | pa.ChunkedArray]:
    pieces = _batches(history, ["indices", *key_columns(history)], superseded) if history.records_keys else ()
    return (all_keys(history, rows) for rows in pieces)


def _keys_among(history: History, texts: list[str], superseded: bool) -> set[str]:
    """Those that are keys as they stand."""
    if not texts:
        return set()
    lists = filter(None, map(history.datasets.key_list, history.datasets.numberings))
    found, wanted = {key for listed in lists for key in listed.indices_by_key(texts)}, pa.array(texts, pa.string())
    for keys in _recorded_keys(history, superseded):
        found.update(pc.unique(keys.filter(pc.is_in(keys, wanted))).to_pylist())
        if len(found) == len(texts):
            break
    return found


def _matches(history: History, patterns: set[str], superseded: bool) -> dict[str, list[str]]:
    """The keys that each pattern matches, sorted. A pattern may leave out the folder that all paths are in."""
    found: dict[str, set[str]] = {pattern: set() for pattern in patterns}
    for keys, root in _key_pieces(history, superseded) if patterns else ():
        for pattern, some in found.items():
            is_match = pc.match_substring_regex(keys, f"(?s)^(?:{_regex(root, False)})?{_regex(pattern, True)}$")
            some.update(pc.unique(keys.filter(is_match)).to_pylist())
            _check_count(len(some), f"{pattern!r} matches")
    for pattern in sorted(pattern for pattern, some in found.items() if not some):
        if not history.records_keys:
            raise LedgerError(f"{history.path} has no key that matches {pattern!r}. `ledger step` shows some keys.")
        warn(f"No key that was received matches {pattern!r}.")
    return {pattern: sorted(some) for pattern, some in found.items() if some}


def _key_pieces(history: History, superseded: bool) -> Iterator[tuple[pa.Array | pa.ChunkedArray, str]]:
    datasets = history.datasets
    for numbering in datasets.numberings:
        if (listed := datasets.keys(numbering)) is not None:
            yield from ((keys, datasets.root(numbering)) for keys in listed.chunks)
    yield from ((keys, "") for keys in _recorded_keys(history, superseded))


def _regex(text: str, has_wildcards: bool) -> str:
    wildcards = {"*": ".*", "?": "."} if has_wildcards else {}
    return "".join(wildcards.get(char) or f"\\x{{{ord(char):x}}}" for char in text)


def _numbers(history: History, numbers: range, superseded: bool) -> list[int]:
    if numbers.stop == LIMIT and not history.counts_keys:
        numbers = range(numbers.start, max(numbers.start + 1, history.dataset_length), numbers.step)
    if not numbers[_MOST_LISTED:]:
        return list(numbers)
    numbers = numbers if numbers.step > 0 else numbers[::-1]
    if numbers[0] < 0 or not (history.counts_keys or numbers[-1] < history.dataset_length):
        return [numbers[0], numbers[-1]]  # which are refused like any index that the dataset lacks
    met, next_count = IndexSet(2**63 - 1), _MOST_NAMED
    met.add(np.array([min(numbers[0], LIMIT)]))  # so that there is an answer even if none has come
    low, high, step = (min(number, LIMIT) for number in (numbers[0], numbers[-1], numbers.step))
    for some in _received_numbers(history, superseded):
        some = some[(some >= low) & (some <= high)]
        met.add(some[(some - low) % step == 0])
        if met.added > next_count:
            _check_count(met.count, "The range has")
            next_count = 2 * met.added
    _check_count(met.count, "The range has")
    return [number for piece in met.listed(True) for number in piece.tolist()]


def _received_numbers(history: History, superseded: bool) -> Iterator[Ints]:
    if history.goes_by_keys:
        yield from (np.asarray(numbers_of(keys).drop_null()) for keys in _recorded_keys(history, superseded))
        return
    datasets = history.datasets
    for rows in _batches(history, ["indices"], superseded):
        numbering = datasets.present if history.is_stream else datasets.of(rows["attempt"][0].as_py())
        yield datasets.translate(Flat.of(rows["indices"]).values, numbering, datasets.present)


def _check_count(count: int, what: str) -> None:
    if count > _MOST_NAMED:
        raise LedgerError(
            f"{what} more than {_MOST_NAMED:,} samples. Ask for fewer, or query the file that "
            "`ledger export RUN FILE --rows samples` writes. `ledger sources` counts whole sources."
        )
