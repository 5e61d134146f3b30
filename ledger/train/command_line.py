"""Preparing the command line for Hydra: hiding secrets in URLs, quoting paths, and a workaround for Python 3.14."""

import argparse
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

from ledger.train.hydra_versions import register_resolver

_PATH_SETTING = re.compile(r"(\+*(?:run_dir|replay|exclude))=([^\['\"].*)")
_URL_SETTING = re.compile(r"\+*(?:run_dir|replay|exclude)=.*://")
# A URL's credentials, and its options.
_SECRET = re.compile(r"(?<=://)[^/:@?]*:[^@]*(?=@)|(?<=\?)[^'\"]+")
_secrets: list[str] = []
register_resolver("url_secret", lambda number: _secrets[number])


def with_secrets_hidden(argument: str) -> str:
    """Hydra prints its arguments at a failure, and can write them to files. So it gets a reference to each secret."""

    def hide(secret: re.Match[str]) -> str:
        if "${" in secret[0]:  # a reference already, such as ${oc.env:KEY}
            return secret[0]
        _secrets.append(secret[0])
        return f"${{url_secret:{len(_secrets) - 1}}}"

    return _SECRET.sub(hide, argument) if _URL_SETTING.match(argument) else argument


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
