"""Encoding and checking the JSON of attempts and saved states.

Each document carries a format version and a checksum, so that a newer or damaged one is refused, not misread.
"""

from typing import Annotated, Any, TypeVar

import msgspec
import xxhash

from ledger.errors import Damaged, LedgerError

VERSION = 3
"""That of a run which is written to now, and the newest that can be read."""

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
T = TypeVar("T")

_MALFORMED = (msgspec.MsgspecError, ValueError, RecursionError, OverflowError)


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(fields, order="sorted"))


def encode(document: object, version: int = 1) -> bytes:
    fields = {"version": version, **msgspec.to_builtins(document)}
    return msgspec.json.encode({**fields, "checksum": _checksum(fields)})


def decode(data: bytes | str, kind: type[T], name: str, remedy: str) -> T:
    """The document in `data`. `name` and `remedy` go into the error if it is not sound."""
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        check_version(fields.get("version"), name)
        saved = fields.pop("checksum", None)
        if saved != _checksum(fields):
            raise ValueError(f"it carries the checksum {saved!r:.40}, its content has {_checksum(fields)!r}")
        return msgspec.convert(fields, kind)
    except _MALFORMED as error:
        raise Damaged(f"{name} is damaged: {error}. {remedy}") from None


def check_version(version: object, name: str) -> None:
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > VERSION:
        raise LedgerError(
            f"{name} has format version {version}, and this index-ledger reads versions up to {VERSION}. "
            "Upgrade index-ledger."
        )
