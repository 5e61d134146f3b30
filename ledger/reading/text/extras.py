"""Telling the user which extra to install, where a page or a file needs a package that is missing."""

from importlib.util import find_spec

from ledger.errors import LedgerError

_PACKAGES = {"PIL": "pillow"}


def require_extra(extra: str, what: str, *modules: str) -> None:
    if missing := [_PACKAGES.get(module, module) for module in modules if find_spec(module) is None]:
        raise LedgerError(
            f"{what} needs {' and '.join(missing)}. Install index-ledger with its `{extra}` extra, "
            f"for example by `pip install '.[{extra}]'` in its repository."
        )
