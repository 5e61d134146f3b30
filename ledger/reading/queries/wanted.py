"""Turning the indices and keys that a user gives into what a search has to look for."""

import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int
from ledger.reading.numbers.key_hashes import hashed
from ledger.reading.scan.datasets import Numbering
from ledger.reading.scan.history import History
from ledger.reading.text.index_files import digits_or_key

Sample = SupportsIndex | str | os.PathLike[str]
Samples = Sample | Iterable[Sample]


class Wanted:
    """The samples that a user has named, checked against the run.

    An index means a sample of the present dataset. A key may also name one that only an earlier dataset had. Where
    keys alone name the samples, a number stands for the key with those digits.
    """

    def __init__(self, history: History, samples: Samples, superseded: bool = False) -> None:
        self.samples = [_key_or_index(history, sample) for sample in as_list(history, samples)]
        keys = [sample for sample in self.samples if isinstance(sample, str)]
        indices = [sample for sample in self.samples if not isinstance(sample, str)]
        if (
            history.ancestors
            and history.ancestors[-1].attempt.rows_have_names
            and (at := next(filter(str.isdecimal, keys), ""))
        ):
            raise LedgerError(
                f"The rows of {history.path} go by the names that they were given. Give that of row {at}."
            )
        if history.ancestors and not history.is_stream and indices and max(indices) >= history.dataset_length:
            raise LedgerError(
                f"There is no index {max(indices)}: the dataset of {history.path} has "
                f"{history.dataset_length} samples, numbered from 0."
            )
        self._datasets = datasets = history.datasets
        self._indices = np.array(indices, np.int64)
        others = map(datasets.of, history.with_batches if superseded else ())
        known = (
            (numbering, datasets.key_list(numbering))
            for numbering in dict.fromkeys([*datasets.numberings, *others])
            if keys
        )
        self.by_key = {numbering: some.indices_by_key(keys) for numbering, some in known if some is not None}
        """The indices of each key, in each numbering that has it."""
        found = {key for some in self.by_key.values() for key in some}
        self.keys: dict[str, str] = {}
        """If rows hold their keys: those to look for, each with the name that the user gave for it."""
        if history.records_keys:
            for numbering, by_key in self.by_key.items():
                firsts = np.array([some[0] for some in by_key.values()], np.int64)
                self.keys |= zip(datasets.keys_of(firsts, numbering).to_pylist(), by_key, strict=True)
            self.keys |= zip(keys, keys, strict=True)
        elif unknown := [key for key in keys if key not in found]:
            raise _unknown(history, unknown)

    def under(self, numbering: Numbering, with_keys: bool = True) -> Ints:
        """Their indices in that numbering, sorted and each once."""
        datasets, by_key = self._datasets, self.by_key.get(numbering, {}) if with_keys else {}
        keyed = np.array([index for some in by_key.values() for index in some], np.int64)
        indices = datasets.translate(self._indices, datasets.present, numbering) if len(self._indices) else keyed
        return np.union1d(indices[indices >= 0], keyed)

    def numbers(self, history: History, superseded: bool) -> Ints:
        """What to ask the lookups of `ledger index` for: their indices in each attempt, and their keys' hashes."""
        attempts = history.with_batches if superseded else history.cuts
        indices = map(self.under, {self._datasets.of(attempt) for attempt in attempts})
        return np.unique(np.concatenate([hashed(pa.array(list(self.keys), pa.string())), *indices]))


def as_list(history: History, samples: Samples) -> list[Any]:
    """One sample, or any collection of them, as a plain list.

    From a table such as that of `worst`, it takes the keys wherever an index may not always mean the same sample.
    """
    if isinstance(samples, pa.Table) and "index" in samples.column_names:
        rows, by_key = samples.to_pylist(), history.records_keys or history.datasets.is_renumbered
        return list(
            dict.fromkeys(row["key"] if by_key and row.get("key") is not None else row["index"] for row in rows)
        )
    given: Any = samples
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return list(given.to_pylist())
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else list(given)


def _key_or_index(history: History, sample: Any) -> str | int:
    if isinstance(sample, str | os.PathLike):
        return str(os.fspath(sample)).encode(errors="backslashreplace").decode()
    return digits_or_key(sample) if history.goes_by_keys else check_int("A sample that is not a key (a string)", sample)


def _unknown(history: History, unknown: list[str]) -> LedgerError:
    datasets = history.datasets
    if (keyed := next((numbering for numbering in reversed(datasets.numberings) if numbering.keys_file), None)) is None:
        remedy = "Record with key_of=." if history.is_stream else "Give an index, or record with keys=."
        return LedgerError(f"{history.path} has no keys, so {unknown[0]!r} names no sample. {remedy}")
    keys = history.column(keyed.keys_file or "")
    near = keys.filter(pc.match_substring(keys, os.path.basename(unknown[0])))
    example = (near if len(near) else keys.drop_null())[:1].to_pylist()
    more = f" (nor {len(unknown) - 1} more of those given)" if len(unknown) > 1 else ""
    hint = f" Its keys look like {example[0]!r}." if example else ""
    return LedgerError(f"{history.path} has no key {unknown[0]!r}{more}.{hint}")
