"""Finding one dataset's samples in another, by their keys."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.reading.key_lookup import root_of


def starts_with(keys: pa.ChunkedArray, first: pa.ChunkedArray) -> bool:
    return bool(keys[: len(first)].equals(first))


def match(old: pa.ChunkedArray, new: pa.ChunkedArray, are_paths: bool) -> Ints:
    """Each old sample's index in the new dataset, or -1. Samples that share a key, or have none, pair off in order.

    Paths are also tried without the folder that they all lie in, since that may have been moved.
    """
    found = _pair_off(old, new)
    if are_paths and (found < 0).any() and min(len(old) - old.null_count, len(new) - new.null_count):
        old_root, new_root = root_of(old), root_of(new)
        if old_root != new_root:
            moved = _pair_off(pc.utf8_slice_codeunits(old, len(old_root)), pc.utf8_slice_codeunits(new, len(new_root)))
            return max(found, moved, key=lambda indices: np.count_nonzero(indices >= 0))
    return found


def _pair_off(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Ints:
    both = pa.concat_arrays([chunk.cast(pa.large_string()) for chunk in (*new.chunks, *old.chunks)])
    codes = pc.dictionary_encode(both, "encode").indices.to_numpy()
    new_codes, old_codes = codes[: len(new)], codes[len(new) :]
    holders = np.bincount(new_codes, minlength=codes.max(initial=0) + 1)
    turns = _turns(old_codes)
    places = np.cumsum(holders)[old_codes] - holders[old_codes] + turns
    by_code = np.append(np.argsort(new_codes, kind="stable"), -1)
    return np.asarray(by_code[np.where(turns < holders[old_codes], places, -1)])


def _turns(codes: Ints) -> Ints:
    """For each code, how often it has come before."""
    counts, turns = np.bincount(codes), np.zeros(len(codes), np.int64)
    if counts.max(initial=0) > 1:
        order = np.argsort(codes, kind="stable")
        turns[order] = np.arange(len(codes)) - (np.cumsum(counts) - counts)[codes[order]]
    return turns
