"""Formatting values as short text, so that the terminal and the report show them alike."""

import re
import unicodedata
from pathlib import PurePath

from ledger.format.directory import TRAINERS_FOLDER, Location

_LAYOUT = "\n\t\u200c\u200d"


def visible(text: str) -> str:
    """The text with its control characters spelt out, so that it cannot steer a terminal or hide a part."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in hidden else char for char in text)


def visible_lines(text: str) -> str:
    """The same for running text, which keeps its line ends, its tabs and the joiners that some scripts need."""
    return "".join(part if part in _LAYOUT else visible(part) for part in re.split(f"([{_LAYOUT}])", text))


def job_name(run: Location) -> str:
    """The name of the run's folder, or of the folder around it if that is only a job's `ledger`."""
    return (run.name == TRAINERS_FOLDER and PurePath(str(run)).parent.name) or run.name


def span(first: int | None, last: int | None) -> str:
    if first is None or last is None or last < first:
        return "none"
    return str(first) if first == last else f"{first} to {last}"


def shown(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.4g}"
        case range():
            return span(value.start, value.stop - 1)
        case list():
            return " ".join(f"[{shown(item)}]" if isinstance(item, list) else shown(item) for item in value)
        case _:
            return visible(str(value))
