"""The samples that a trainer of TRL's has prepared, as the rows of the user's dataset that they are made of."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import Dataset

import ledger
from ledger.arrays import Ints
from ledger.errors import LedgerError

TOKENS, LENGTHS = "input_ids", "seq_lengths"


@dataclass(frozen=True)
class Layout:
    """Which rows each prepared sample has. A *piece* is all that one sample has of one row."""

    edges: Ints
    """Where each sample's pieces begin, and where the last one's end."""
    rows: Ints
    lengths: Ints | None
    """The tokens of each piece, if the samples are packs."""
    count: int
    """Of the user's rows."""
    names: pa.Array | None = None

    def keys_of(self, index: int) -> list[str]:
        rows = self.rows[self.edges[index] : self.edges[index + 1]]
        return list(map(str, rows.tolist() if self.names is None else self.names.take(rows).to_pylist()))

    def lengths_of(self, index: int) -> list[int]:
        assert self.lengths is not None
        return self.lengths[self.edges[index] : self.edges[index + 1]].tolist()  # type: ignore[no-any-return]

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The user's options, which speak of rows, as `record` takes them for the prepared samples."""
        exclude = as_list("exclude", () if given.get("exclude") is None else given["exclude"])
        by_loader = self.lengths is None and self.names is None and given.get("key_of") is not None
        keys, rows = self._resolved(exclude, by_loader)
        has_words = self.names is not None and not pc.any(pc.utf8_is_decimal(self.names)).as_py()
        found: dict[str, Any] = {"keys": None, "exclude": keys, "numbers_are_keys": True, "rows_have_names": has_words}
        if self.lengths is None:  # such a sample can leave the order, and a table of keys can guard it
            found["excluded_indices"] = np.flatnonzero(np.isin(self.rows, rows))
            found["keys"] = None if self.names is None else self.names.take(self.rows)
        return {**given, **found}

    def _resolved(self, samples: list[Any], by_loader: bool) -> tuple[list[str], list[int]]:
        """Their keys, and the rows of those that are numbers. A number is a row's, unless a row has it as its name."""
        keys, rows = [], []
        texts = [str(getattr(sample, "key", sample)) for sample in samples]
        asked = pa.array(texts, pa.large_string())
        known = set() if self.names is None else set(self.names.filter(pc.is_in(self.names, asked)).to_pylist())
        for sample, text in zip(samples, texts, strict=True):
            if text in known or (by_loader and isinstance(sample, str)):
                keys.append(text)
            else:
                rows.append(row := self._row(sample))
                keys += [] if by_loader else [str(row if self.names is None else self.names[row])]
        return keys, rows

    def _row(self, sample: Any) -> int:
        with suppress(TypeError, ValueError):
            row = int(sample) if isinstance(sample, str) and self.names is None else operator.index(sample)
            if 0 <= row < self.count:
                return row
        named = "" if self.names is None else f", and have names such as {str(self.names[0])!r}"
        raise LedgerError(f"exclude has {sample!r:.60}, and the dataset's rows are 0 to {self.count - 1}{named}.")


def as_list(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise LedgerError(f"{name} needs a list, not {given!r:.60}.")
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return list(given.to_pylist())
    return list(given.tolist() if hasattr(given, "tolist") else given)


class Rows(Dataset[Any]):
    """The prepared dataset. It notes each sample's rows, and takes the excluded ones out of their packs."""

    def __init__(self, prepared: Any, layout: Layout, notes: bool) -> None:
        """Without `notes`, the keys come from the loader's `key_of`, or from the run that it replays."""
        self.prepared, self.layout, self._notes = prepared, layout, notes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "prepared":
            raise AttributeError(name)
        return getattr(self.prepared, name)

    def __len__(self) -> int:
        return len(self.prepared)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0] if hasattr(index, "__index__") else self.prepared[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        samples, noted = self.prepared.__getitems__(indices), list[str | list[str]]()
        for at, index in enumerate(indices):
            keys = self.layout.keys_of(index := index % len(self))
            if self.layout.lengths is not None:
                samples[at], keys = without_excluded(samples[at], keys, self.layout.lengths_of(index))
            noted.append(keys if self.layout.lengths is not None else keys[0])
        if self._notes:
            ledger.note(noted if len(noted) > 1 else noted[0])
        return samples  # type: ignore[no-any-return]

    def lengths_in(self, indices: list[int], keys: list[Any]) -> list[list[int]] | None:
        """For each pack of a batch, the tokens of each row that it has been left with."""
        if self.layout.lengths is None:
            return None
        packs = (zip(self.layout.keys_of(index), self.layout.lengths_of(index), strict=True) for index in indices)
        return [[length for key, length in pack if key in kept] for pack, kept in zip(packs, keys, strict=True)]


def without_excluded(pack: dict[str, Any], keys: list[str], lengths: list[int]) -> tuple[dict[str, Any], list[str]]:
    """A pack that has only excluded rows stays as it is, for the loader to leave out."""
    are_wanted = list(map(ledger.unseen, keys))
    if all(are_wanted) or not any(are_wanted):
        return pack, keys
    if len(pack[TOKENS]) != sum(lengths):
        raise LedgerError("A pack has been cut since the trainer has made it, so a row cannot be taken out of it.")
    masks = dict.fromkeys(pack, np.repeat(are_wanted, lengths)) | {LENGTHS: np.array(are_wanted)}
    kept = {
        name: list(itertools.compress(values, masks[name])) if isinstance(values, list) else values[masks[name]]
        for name, values in pack.items()
        if np.ndim(values) and len(values) == len(masks[name])
    }
    return pack | kept, list(itertools.compress(keys, are_wanted))
