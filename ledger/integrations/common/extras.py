"""What an integration says when its framework is missing, or has a version that is not supported."""

from importlib import metadata
from types import TracebackType

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from ledger.errors import LedgerError, warn

SUPPORTED = {
    "lightning": ["lightning>=2.5,<3"],
    "accelerate": ["accelerate>=1.1,<2"],
    "transformers": ["transformers>=5.20.2,<6", "accelerate>=1.16,<2"],
    "keras": ["keras>=3.16,<4"],
}
"""The extras of pyproject.toml, which a test holds equal. A copy that is not installed has no metadata to ask."""


class MissingExtra(LedgerError, ImportError):
    """Also an `ImportError`, which is what code that probes for an optional module catches."""


class extra:
    """Goes around the imports of an integration's framework: `with extra("keras"): import keras`.

    An unsupported version that imports gives a warning. One that does not, or a missing framework, gives an error
    that ends with `hint`. This is a class because a generator's warning would point at contextlib, not at the import.
    """

    def __init__(self, name: str, hint: str = "") -> None:
        self._name, self._hint = name, hint

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        name = self._name
        unsupported = "".join(map(_unsupported, SUPPORTED[name]))
        remedy = f"Install the extra index-ledger[{name}], with `pip install '.[{name}]'` in a clone of the repository."
        if error is None:
            if unsupported:
                warn(f"ledger.integrations.{name} may fail, or record the wrong steps. {unsupported}{remedy}")
        # The wrong version can fail in any way, such as with an AttributeError.
        elif isinstance(error, Exception if unsupported else ImportError):
            raise MissingExtra(
                f"ledger.integrations.{name} cannot import what it needs: {error}. {unsupported}{remedy}{self._hint}",
                name=error.name if isinstance(error, ImportError) else None,
            ) from error


def _unsupported(supported: str) -> str:
    """A sentence if the installed version is known to be outside `supported`, and otherwise nothing."""
    requirement = Requirement(supported)
    try:
        installed = Version(metadata.version(requirement.name) or "")
    except (metadata.PackageNotFoundError, InvalidVersion):
        return ""
    if requirement.specifier.contains(installed, prereleases=True):
        return ""
    return f"{requirement.name} {installed} is installed, and the supported versions are {supported}. "
