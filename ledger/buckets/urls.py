"""The URL of a place in a bucket. It may hold a secret, which no message and no file may show."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlencode

from ledger.errors import LedgerError

_SCHEMES = "s3", "gs", "abfs", "abfss"
# A `Path` keeps only one of the slashes.
_START = re.compile(rf"(?:({'|'.join(_SCHEMES)}):/+|([a-z][a-z0-9+.-]+):/{{2,}})", re.IGNORECASE)
# A secret key often has a slash in it, and is pasted as it is.
_REST = re.compile(r"(?:([^/:@?]*)(?::([^@]*))?@)?([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
LOCATING_OPTIONS = frozenset({"region", "scheme", "endpoint_override"})
"""The options that say where a bucket is. Any other may be a secret."""


@dataclass(frozen=True, repr=False)
class Url:
    """A place in a bucket. `str` and `repr` leave out the credentials and the options, so it is safe to print."""

    scheme: str
    host: str
    """The bucket, or for Azure the account."""
    prefix: str
    user: str = field(default="", compare=False)
    password: str = field(default="", compare=False)
    query: str = field(default="", compare=False)

    def __str__(self) -> str:
        # In abfs://container@account, what stands in the user's place is a part of the address.
        names_container = self.scheme.startswith("abfs") and self.user and not self.password
        container = f"{self.user}@" if names_container else ""
        return f"{self.scheme}://{container}{self.host}/{self.prefix}".rstrip("/")

    def __repr__(self) -> str:
        return repr(str(self))

    def __truediv__(self, name: str) -> "Url":
        return replace(self, prefix=f"{self.prefix}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def with_secrets(self) -> str:
        credentials = f"{self.user}:{self.password}" if self.password else self.user
        authority = f"{credentials}@{self.host}" if credentials else self.host
        return f"{self.scheme}://{authority}/{self.prefix}" + (f"?{self.query}" if self.query else "")

    @property
    def for_shell(self) -> str:
        """For a command in a message: with the options that say where the bucket is, and no others."""
        options = urlencode([one for one in parse_qsl(self.query) if one[0] in LOCATING_OPTIONS], safe=":/")
        return shlex.quote(f"{self}?{options}" if options else str(self))

    def scrubbed(self, text: str) -> str:
        """A library's message, without what is secret here."""
        options = (value for name, value in parse_qsl(self.query) if name not in LOCATING_OPTIONS and len(value) > 7)
        secrets = [self.query, self.password, unquote(self.password), self.user * bool(self.password), *options]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


class Masked(str):
    """A URL as text without its secrets, for code that may print it. `url_in` still finds all of it.

    That holds only for this very object: a copy, even by `str`, is plain text.
    """

    url: Url

    @classmethod
    def of(cls, text: str) -> str:
        """The text as it is, unless it is a URL with credentials or options."""
        with suppress(LedgerError):  # a bad URL is reported where it is used
            if (url := url_in(text)) is not None and (url.user or url.password or url.query):
                text = masked = cls(url)
                masked.url = url
        return text


def url_in(path: object) -> Url | None:
    """The URL that a user's path is, or None if it is local. An unknown scheme is refused, not taken for a folder."""
    path = path.url if isinstance(path, Masked) else path
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if isinstance(text, Url):
        return text
    if not isinstance(text, str) or not (start := _START.match(text.strip())):
        return None
    if start[1] is None:
        raise LedgerError(
            f"{start[2]}:// is not a place for a run. Give a local path, or a URL with s3://, gs:// or abfs://."
        )
    rest = _REST.fullmatch(text.strip()[start.end() :])
    assert rest is not None
    user, password, host, prefix, query = rest.groups("")
    parts = [part for part in prefix.split("/") if part not in ("", ".")]
    if not re.fullmatch(r"[\w.-]+(:\d{1,5})?", host) or ".." in parts or "\0" in prefix:
        raise LedgerError(
            f"This {start[1]}:// URL names no place in a bucket. It has the form {start[1]}://BUCKET/RUN."
        )
    return Url(start[1].lower(), host, "/".join(parts), user, password, query)
