"""`key_of=`: the keys of samples that have been loaded."""

import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ledger.errors import LedgerError, pass_on_if_signalled
from ledger.format import extras
from ledger.format.attempts import KeyOf
from ledger.format.extras import SampleKeys
from ledger.reading.text.index_files import KeyedIndex
from ledger.samples.fields import fields_of
from ledger.samples.noting import Notes

KeyOfArgument = str | Callable[[Any], Any] | None
DEFAULT_FIELD = "__key__"


@dataclass(frozen=True)
class KeyFinder:
    """Applies `key_of=` or `source_of=`. A key is text, and a number stands for its digits."""

    given: str | Callable[[Any], Any]
    argument: str = "key_of"

    @classmethod
    def of(cls, given: KeyOfArgument, argument: str = "key_of") -> "KeyFinder | None":
        if given is not None and not (isinstance(given, str) or callable(given)):
            raise LedgerError(f"{argument} must be the name of a field, or a function of a sample, not {given!r:.60}.")
        return None if given is None else cls(given, argument)

    @property
    def described(self) -> KeyOf:
        return KeyOf(self.given if isinstance(self.given, str) else None)

    def of_sample(self, sample: Any) -> str | list[str] | None:
        return named(self._find(sample))

    def of_samples(self, samples: Sequence[Any]) -> SampleKeys:
        found = list(map(self._find, samples))
        return found if set(map(type, found)) == {str} else list(map(named, found))

    def of_batch(self, batch: Any) -> SampleKeys:
        """For what a dataset has batched itself. A list then has one entry for each sample."""
        found = _plain(self._find(batch))
        return list(map(named, found)) if isinstance(found, list | tuple) and found else [named(found)]

    def _find(self, sample: Any) -> Any:
        given = self.given
        if sample is None:
            return None
        if not isinstance(given, str):
            return given(sample)
        if type(sample) is dict or isinstance(sample, Mapping):
            if given in sample:
                return sample[given]
        elif given == DEFAULT_FIELD:
            return _default_key(sample)
        elif hasattr(sample, given):
            return getattr(sample, given)
        if given == DEFAULT_FIELD:
            return None
        raise LedgerError(
            f"{self.argument} names the field {given!r}, and a sample is a {type(sample).__name__} with the fields "
            f"{list(fields_of(sample) or ())!r:.200}. Keep that field in the samples, or give {self.argument} a "
            "function."
        )


def _default_key(sample: Any) -> Any:
    """Nobody has asked for this attribute, so a method of that name is none, and looking must not end the job."""
    try:
        key = getattr(sample, DEFAULT_FIELD, None)
    except Exception as error:
        pass_on_if_signalled(error)
        return None
    return None if callable(key) else key


def sources_of(finder: KeyFinder, samples: Any, count: int, is_list: bool) -> tuple[str | None, ...]:
    """`samples` is a list of them, or else a batch that the dataset has put together. That may be of one source."""
    found = finder.of_samples(samples) if is_list else finder.of_batch(samples)
    if len(found) not in (1, count) or any(isinstance(source, list) for source in found):
        raise LedgerError(f"source_of must give one name for each of the {count} sample(s), not {found!r:.80}.")
    return tuple(None if source is None else storable(str(source)) for source in found) * (count // len(found))


def noted_keys(notes: Notes, count: int | None) -> SampleKeys:
    """From the calls of `ledger.note`, for that many samples if it is known."""
    if count is not None and len(notes.samples) == count:
        return [named(notes.of_sample(place)) for place in range(count)]
    return list(map(named, notes.of_batch(count)))


def unwanted_among(keys: SampleKeys, excluded: frozenset[str]) -> list[int]:
    """The places of the samples that have an excluded key."""
    each = ([key] if isinstance(key, str) else key or () for key in (keys if excluded else ()))
    return [place for place, some in enumerate(each) if not excluded.isdisjoint(map(storable, some))]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def named(found: Any) -> str | list[str] | None:
    if type(found) in (str, int):
        return str(found)
    if isinstance(found := _plain(found), list | range):
        return [key if type(key) is str else key_text(key) for key in found]
    return None if found is None else key_text(found)


def key_text(key: Any) -> str:
    if type(key) is str:
        return key
    if isinstance(key := _plain(key), bytes | os.PathLike):
        return os.fsdecode(key)
    if isinstance(key, KeyedIndex):
        return key.key
    if isinstance(key, str | int | uuid.UUID):
        return str(key)
    raise LedgerError(
        f"A key must be text or a whole number, and a pack has a list of those, but here is {key!r:.60}. "
        'Join the parts of a key, as in f"{shard}/{row}".'
    )


def storable(key: str) -> str:
    """A file name need not be UTF-8."""
    return key if key.isascii() else key.encode(errors="backslashreplace").decode()


def encoded(keys: SampleKeys) -> bytes | None:
    """None if no sample has a key."""
    if not keys or (keys[0] is None and all(key is None for key in keys)):
        return None
    try:
        return extras.encode_keys(keys)
    except UnicodeError:
        return extras.encode_keys(
            [list(map(storable, key)) if isinstance(key, list) else key and storable(key) for key in keys]
        )
