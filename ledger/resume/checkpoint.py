"""Making and reading what `state_dict` returns. `compatibility.py` says whether a loader can go on from it."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import msgspec
from msgspec import UNSET
from xxhash import xxh3_64_hexdigest

from ledger.errors import LIMIT, LedgerError
from ledger.format import documents
from ledger.format.states import SavedCursor, State
from ledger.order.cursor import Cursor

KEY = "ledger"
_KEYS = re.compile(rf"{KEY}(-[0-9]+)?")
_REMEDY = "Load the state from a sound checkpoint."
_SAVED_NAMES = {"microbatch": "micro", "batches_skipped": "skips", "steps_to_skip": "skip"}
"""The fields of a `Cursor` that have another name in a state."""


def saved_cursor(cursor: Cursor) -> SavedCursor:
    values = msgspec.to_builtins(cursor)
    del values["carries_step"]
    if not cursor.epochs_back:
        del values["epochs_back"]
    return msgspec.convert({_SAVED_NAMES.get(name, name): value for name, value in values.items()}, SavedCursor)


def cursor_of(state: State) -> Cursor:
    return cursor_from(state.place)


def cursor_from(place: SavedCursor) -> Cursor:
    values = {"epochs_back": 0, "carries_step": False} | msgspec.to_builtins(place)
    return msgspec.convert({name: values[_SAVED_NAMES.get(name, name)] for name in Cursor.__struct_fields__}, Cursor)


def encode(state: State, own_to: int = 0) -> dict[str, str]:
    """`own_to` is the rank that the state belongs to, if each has its own."""
    # torch.distributed.checkpoint loads by the keys and lengths of a fresh state. One string always fits.
    # It keeps one rank's value for each key, so a state of a rank's own has a key of its own.
    return {f"{KEY}-{own_to}" if own_to else KEY: documents.encode(state).decode()}


def decode(mapping: Any) -> State:
    keys = [key for key in mapping if _KEYS.fullmatch(str(key))] if isinstance(mapping, Mapping) else []
    text = mapping[keys[0]] if len(keys) == 1 else None
    if not isinstance(text, str):
        found = f"the keys {list(mapping)[:8]!r:.200}" if isinstance(mapping, Mapping) else f"{mapping!r:.60}"
        raise LedgerError(
            f"This is not a ledger's state: that has a string under the key {KEY!r}, and here is {found}. "
            "Pass what loader.state_dict() returned. For a job that began without the ledger, call loader.start_at."
        )
    state = documents.decode(text, State, "The state", _REMEDY)
    place = state.place
    numbers = [value for field in fields(place) if isinstance(value := getattr(place, field.name), int)]
    numbers.remove(place.fingerprint)
    orders = [order for order in (place.order, place.next_order) if order]
    numbers += [number for order in orders for number in (*order.batches, order.epoch or 0)]
    if not all(0 <= number < LIMIT for number in numbers) or not all(order.batches for order in orders):
        raise LedgerError(f"The state is damaged: its place in the run is out of range. {_REMEDY}")
    return state


def fingerprint_of(state: State) -> str:
    """A hash that shows whether all ranks load the same state.

    It leaves out what the user's own sampler or dataset may make differ from rank to rank.
    """
    common = replace(
        state, rows=UNSET, listing=UNSET, sampler_progress=UNSET, sampler_run=UNSET, if_peek=UNSET, rhythm=UNSET
    )
    common = replace(common, stream=replace(state.stream, carries=False, sent=UNSET)) if state.stream else common
    return xxh3_64_hexdigest(repr(encode(common)).encode())
