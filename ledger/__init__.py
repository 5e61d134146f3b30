"""Record, query, replay and resume the batches of a distributed PyTorch job."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ledger.errors import LedgerError, LedgerWarning

if TYPE_CHECKING:
    from ledger.bisecting.api import bisect
    from ledger.checking import check
    from ledger.loader.api import record, replay
    from ledger.loader.loader import LedgerLoader
    from ledger.loader.sampler import LedgerSampler
    from ledger.loader.zipping import zip as zip
    from ledger.order.mixture_sampler import MixtureSampler
    from ledger.order.shuffle import ShuffleSampler
    from ledger.reading.run import Run, open
    from ledger.reading.text.index_files import read_indices
    from ledger.samples.noting import note
    from ledger.showing.api import show
    from ledger.stream.iterating.leaving_out import unseen
    from ledger.watching.api import watch

# Without `zip`, so that `from ledger import *` leaves the built-in one alone.
__all__ = [
    "LedgerError",
    "LedgerLoader",
    "LedgerSampler",
    "LedgerWarning",
    "MixtureSampler",
    "Run",
    "ShuffleSampler",
    "bisect",
    "check",
    "note",
    "open",
    "read_indices",
    "record",
    "replay",
    "show",
    "unseen",
    "watch",
]

# Imported on first use, so that reading a run never pays for `import torch`.
_HOMES = {
    "LedgerLoader": "ledger.loader.loader",
    "LedgerSampler": "ledger.loader.sampler",
    "MixtureSampler": "ledger.order.mixture_sampler",
    "Run": "ledger.reading.run",
    "ShuffleSampler": "ledger.order.shuffle",
    "bisect": "ledger.bisecting.api",
    "check": "ledger.checking",
    "note": "ledger.samples.noting",
    "open": "ledger.reading.run",
    "read_indices": "ledger.reading.text.index_files",
    "record": "ledger.loader.api",
    "replay": "ledger.loader.api",
    "show": "ledger.showing.api",
    "unseen": "ledger.stream.iterating.leaving_out",
    "watch": "ledger.watching.api",
    "zip": "ledger.loader.zipping",
}


def __dir__() -> list[str]:
    return [*__all__, "zip"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'ledger' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
