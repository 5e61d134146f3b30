"""The arguments of `record` that apply to every kind of data, checked."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ledger.errors import LedgerError, check_int
from ledger.format.directory import Location, absolute
from ledger.format.paths import PathLike
from ledger.order.dealing import Dealing
from ledger.samples.key_of import KeyFinder

_CHOICES = {
    "seeding": ("batch", "sample", "off"),
    "on_error": ("raise", "warn"),
    "resume": ("exact", "adapt"),
    "uneven": ("warn", "raise", "stop"),
}


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The checked arguments that apply to streams and to datasets with indices alike."""

    path: Location
    accumulate: int
    declares_steps: bool
    """Whether `accumulate` was given."""
    seed: int | None
    seeding: str
    group: Any
    local: bool
    digest: bool
    on_error: str
    adapts: bool
    key_finder: KeyFinder | None
    source_finder: KeyFinder | None
    numbers_are_keys: bool
    """Whether an integration has made the user's row numbers the keys."""
    rows_have_names: bool
    trial: bool
    """Whether this process records its shard alone, as `ledger.check` does."""
    dealing: Dealing | None


def check_common(path: PathLike, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `CommonOptions`, from the keyword arguments of `record` and any `trial` and `dealing`."""
    for name, choices in _CHOICES.items():
        if name in arguments and arguments[name] not in choices:
            named = [f'"{choice}"' for choice in choices]
            raise LedgerError(f"{name} must be {', '.join(named[:-1])} or {named[-1]}, not {arguments[name]!r}.")
    if (seed := arguments["seed"]) is not None:
        if not hasattr(seed, "__index__") or not -(2**63) <= operator.index(seed) < 2**64:
            raise LedgerError(f"seed must be a whole number that fits 64 bits, not {seed!r}.")
        seed = operator.index(seed)
    return {
        "path": absolute(path),
        "accumulate": 1 if arguments["accumulate"] is None else check_int("accumulate", arguments["accumulate"], 1),
        "declares_steps": arguments["accumulate"] is not None,
        "seed": seed,
        "adapts": arguments["resume"] == "adapt",
        "local": bool(arguments["local"]),
        "digest": bool(arguments["digest"]),
        "trial": arguments.get("trial", False),
        "dealing": arguments.get("dealing"),
        "key_finder": KeyFinder.of(arguments.get("key_of")),
        "source_finder": KeyFinder.of(arguments.get("source_of"), "source_of"),
        "numbers_are_keys": arguments.get("numbers_are_keys", False),
        "rows_have_names": arguments.get("rows_have_names", False),
        **{name: arguments[name] for name in ("seeding", "group", "on_error")},
    }
