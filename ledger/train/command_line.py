"""Two things that Hydra's command line needs help with."""

import argparse
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

_PATH_SETTING = re.compile(r"(\+*(?:run_dir|replay|exclude))=([^\['\"].*)")


def with_path_quoted(argument: str) -> str:
    """Hydra's grammar takes a path with a character such as `~` or `é` only in quotes."""
    if setting := _PATH_SETTING.fullmatch(argument):
        try:
            OverridesParser.create().parse_overrides([argument])
        except OverrideParseException:
            return f"{setting[1]}={QuotedString(setting[2], Quote.single).with_quotes()}"
    return argument


def allow_lazy_help() -> None:
    """From Python 3.14 on, argparse checks each help text as it is added, and one of Hydra 1.3's is no string."""
    if hasattr(argparse.ArgumentParser, "_check_help"):
        argparse.ArgumentParser._check_help = lambda *_: None  # noqa: SLF001
