"""The error for a framework that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ledger.errors import LedgerError


class MissingExtra(LedgerError, ImportError):
    """Also an `ImportError`, which is what code that probes for an optional module catches."""


@contextmanager
def extra(name: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"ledger.integrations.{name} cannot import what it needs: {error}. Install the extra "
            f"index-ledger[{name}], with `pip install '.[{name}]'` in a clone of the repository.{hint}",
            name=error.name,
        ) from error
