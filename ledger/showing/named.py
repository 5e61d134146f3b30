"""What `--data` and `--tokenizer` name."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from ledger.errors import LedgerError
from ledger.session.standby import standing_by

Decode = Callable[[list[int]], str]


def named_object(flag: str, text: str) -> Any:
    """`MODULE:NAME`, where the module may also be a file. The working directory is searched first."""
    module, _, name = text.rpartition(":")
    if not module or not name:
        raise LedgerError(f"{flag} takes MODULE:NAME, such as train:make_dataset, not {text!r}.")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    sys.path[:0] = dict.fromkeys([os.path.abspath(folder), os.getcwd()])
    # A script that reads its arguments as it is imported must not be given ours.
    arguments, sys.argv = sys.argv, [module]
    try:
        with unrecorded():
            imported = importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise LedgerError(
            f"Cannot import {module}, for {flag}: {described(error)}. Run the command where `import {module}` works. "
            "The script's training must be under `if __name__ == '__main__':`."
        ) from error
    finally:
        sys.argv = arguments
    try:
        return reduce(getattr, name.split("."), imported)
    except AttributeError:
        raise LedgerError(
            f"{module} has no {name!r}, which {flag} names. It must be there as soon as the module is imported."
        ) from None


def unrecorded() -> AbstractContextManager[None]:
    """For the user's code that makes the data. A `ledger.record` in it must not take the run from the real job."""
    return standing_by(lambda: True)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:400].rstrip('.')}"


def maker_of(data: Any) -> Callable[[int, int], Any]:
    """From a dataset, a loader, or a function or class that makes one: a function of the rank and the world size."""
    if isinstance(data, Dataset | DataLoader) or not callable(data):
        return lambda rank, world_size: data

    def make(rank: int, world_size: int) -> Any:
        try:
            taken = inspect.signature(data).parameters
            with unrecorded():
                return data(
                    **{key: value for key, value in (("rank", rank), ("world_size", world_size)) if key in taken}
                )
        except LedgerError:
            raise
        except Exception as error:
            raise LedgerError(
                f"Making the data with {getattr(data, '__name__', data)} failed: {described(error)}. Give a dataset, "
                "a loader, or a function that makes one and needs no arguments besides `rank` and `world_size`."
            ) from error

    return make


def decoder_of(tokenizer: Any) -> Decode | None:
    """From something with `decode`, a function of the ids, "bytes", `MODULE:NAME`, or a name for Transformers."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _named_tokenizer(os.fspath(tokenizer))
    decode: Decode | None = getattr(tokenizer, "decode", tokenizer)
    if decode is not None and not callable(decode):
        raise LedgerError(
            f"A tokenizer needs a `decode` method, or is a function of the ids. {tokenizer!r:.60} is neither."
        )
    return decode


def _decode_bytes(ids: list[int]) -> str:
    """An id that is no byte, such as one that ends a document, is shown as `<|256|>`."""
    pieces = (bytes([token]) if token < 256 else b"<|%d|>" % token for token in ids)
    return b"".join(pieces).decode(errors="backslashreplace")


def _named_tokenizer(name: str) -> Any:
    if name == "bytes":
        return _decode_bytes
    if ":" in name and not os.path.exists(name):
        return named_object("--tokenizer", name)
    try:
        return importlib.import_module("transformers").AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except Exception as error:
        raise LedgerError(
            f"Cannot load the tokenizer {name!r} with Transformers: {described(error)}. Give a model's name or folder, "
            "`bytes`, or MODULE:NAME for an object with `decode`."
        ) from error
