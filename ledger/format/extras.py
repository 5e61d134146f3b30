"""What a batch's row holds only with `key_of=` or in a stream: its keys, and what a resume is checked against.

In a frame this is JSON after the indices. In a finished file it is five more columns, which other files do not have.
"""

import itertools
from collections.abc import Sequence

import msgspec
import pyarrow as pa

from ledger.format import frames
from ledger.format.documents import Count

SampleKeys = Sequence[str | list[str] | None]
"""For each sample of a batch its key, its keys if it is a packed sequence, or None."""

BY_KEY = "\0keys"
"""Ends the name of a row of `metrics` whose `values` are for the keys of its batch's packs, and not for the packs."""

FIELDS = [
    ("keys", pa.list_(pa.string())),
    ("key_counts", pa.list_(pa.int64())),
    *((name, pa.int64()) for name in ("turn", "check", "content")),
]


_Extras = tuple[list[str | list[str] | None] | None, Count | None, Count | None, Count | None]
_DECODER = msgspec.json.Decoder(_Extras)
_NO_CHECKS = None, None, None
encode_keys = msgspec.json.Encoder().encode


def decode_keys(keys: bytes) -> list[str | list[str] | None]:
    return list(msgspec.json.decode(keys))


def flattened(keys: SampleKeys) -> list[str | None]:
    return [key for entry in keys for key in (entry if isinstance(entry, list) else [entry])]


def keys_in(keys: bytes | None) -> list[str]:
    return [key for key in flattened(decode_keys(keys)) if key is not None] if keys else []


def grouped(keys: list[str | None], counts: list[int] | None) -> SampleKeys:
    """From the two columns of a row."""
    if counts is None:
        return keys
    rest = iter(keys)
    return [[key for key in itertools.islice(rest, count) if key is not None] for count in counts]


def encode(keys: bytes | None, checks: tuple[int, int, int | None] | None) -> bytes:
    """`keys` is JSON already, since a worker has made it."""
    return frames.as_extras(b"[%b,%b" % (keys or b"null", encode_keys(checks or _NO_CHECKS)[1:]))


def columns(texts: Sequence[bytes]) -> dict[str, pa.Array]:
    """From each row's JSON, which is empty if it has none."""
    keys, *numbers = zip(*map(_decoded, texts), strict=True)
    try:
        found = [pa.array(keys, FIELDS[0][1]), pa.nulls(len(keys), FIELDS[1][1])]
    except pa.ArrowException:  # some are packs
        packs = [some and any(type(key) is list for key in some) for some in keys]
        # A pack without a key has a null, so that every sample has a row in the answers.
        lists = [some and [(key or [None]) if type(key) is list else [key] for key in some] for some in keys]
        flat = [some and list(itertools.chain.from_iterable(some)) for some in lists]
        counts = [list(map(len, some)) if is_packed else None for some, is_packed in zip(lists, packs, strict=True)]
        found = [pa.array(flat, FIELDS[0][1]), pa.array(counts, FIELDS[1][1])]
    found += [pa.array(column, pa.int64()) for column in numbers]
    return dict(zip((name for name, _ in FIELDS), found, strict=True))


def _decoded(text: bytes) -> _Extras:
    try:
        return _DECODER.decode(text)
    except (msgspec.MsgspecError, UnicodeError):  # the row has none
        return None, *_NO_CHECKS
