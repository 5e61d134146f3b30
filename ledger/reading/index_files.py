"""Reading a list of indices or keys from a text file: plain lines, a CSV table, or a printed list or tensor."""

import csv
import io
import operator
import re
from decimal import Decimal
from typing import Any, NamedTuple, SupportsIndex

from ledger.errors import LedgerError, warn
from ledger.format.paths import PathLike, expanded
from ledger.reading.formulas import unguarded

_MOST_BYTES = 64 << 20
"""Some eight million indices. Parsing takes many times a file's size in memory."""
_COMMENT = re.compile(r"^(?:[^\S\n]*(?:#|//)(?!\S).*|sep=.|```.*)$", re.MULTILINE)
_TOTALS = ("total", "totals", "grand total", "sum")
_INDEX_HEADERS = ("index", "indices", "idx", "sample_index")
_KEY_HEADERS = ("key", "keys", "path", "paths", "file", "files", "filename", "file_name", "name")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]{1,3})?")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}(\s+{_NUMBER.pattern})+")
# A list as JSON, Python, numpy or torch prints it.
_LIST = re.compile(r"\s*(?:tensor\(|array\()?[\[{]([^\[\]]*?)[\]}](?:,\s*\w+=[^\s,)]+)*\)?\s*")
_SCALAR = re.compile(r"(?:np\.\w+|tensor)\(([0-9]+|'[^']*')[^()]*\)")
_NESTED = re.compile(r"\s*(?:tensor\(|array\()?\[\s*[\[(]")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,\s][0-9]{3})+")
"""A number with thousands separators, such as 1,234. It could also be several numbers."""
_LIKE_A_PATH = re.compile(r"/|\.\w{1,8}$")


class KeyedIndex(int):
    """An index from a file, which also remembers the key that it stands for in a stream.

    A file does not say whether it is meant for a dataset, which goes by indices, or for a stream, which goes by keys.
    So the line `007` is the index 7 with the key "007". In a table with both columns, the key is the one beside it.
    """

    key: str


def _keyed(index: int, key: str) -> KeyedIndex:
    found = KeyedIndex(index)
    found.key = key
    return found


def digits_or_key(number: Any) -> str:
    """The key that a number stands for in a stream."""
    if isinstance(number, KeyedIndex):
        return number.key
    if isinstance(number, bool) or not isinstance(number, SupportsIndex):
        raise LedgerError(f"A key must be text or a whole number, not {number!r:.60}.")
    return str(operator.index(number))


class _Line(NamedTuple):
    """One line of the file, with its number for messages and its cells."""

    number: int
    text: str
    cells: list[str]


class _Wrong(Exception):
    """A line that cannot be understood. `read_indices` turns it into an error that names the file."""

    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")


def read_indices(path: PathLike) -> list[int] | list[str]:
    """The indices in a text file, or its keys if it holds no numbers, in the file's order.

    They stand one on a line, or apart by commas, or in the `index` or `key` column of a table. Given to a stream, a
    number keeps its leading zeros, and a table with both columns goes by its keys.
    """
    try:
        with expanded(path, "a file of indices").open("rb") as file:
            data = file.read(_MOST_BYTES + 1)  # a device or a pipe has no size to ask for, and may have no end
    except OSError as error:
        raise LedgerError(f"Cannot read {path}: {error.strerror}. Give a file of indices or keys.") from error
    if len(data) > _MOST_BYTES:
        raise LedgerError(
            f"{path} holds more than {_MOST_BYTES >> 20} MiB, the limit for a file of indices or keys. Check that it "
            "is the right file. Pass a longer list as an array, to ledger.record(exclude=) or Run.find."
        )
    try:
        return _values(_lines(_text(data)))
    except _Wrong as wrong:
        raise LedgerError(f"{path}, {wrong}") from None


def _text(data: bytes) -> str:
    text = data.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
    if bad := re.search("[\0\udc80-\udcff]", text):
        raise _Wrong(
            text.count("\n", 0, bad.start()) + 1, "this is not UTF-8 text. Save the file as UTF-8, or export to .csv."
        )
    return text.removesuffix("\x1a")


def _lines(text: str) -> list[_Line]:
    """The lines that hold something."""
    quote, text = '"', _COMMENT.sub("", text)
    if _NESTED.match(text):
        raise _Wrong(1, "this is a list of lists. Flatten it, or keep the column that is meant.")
    if listed := _LIST.fullmatch(text):
        text = "\n" * text.count("\n", 0, listed.start(1)) + _SCALAR.sub(r"\1", listed[1])
        if cut := re.search(r"(?<![^\s,])\.\.\.(?![^\s,])", text):
            raise _Wrong(
                text.count("\n", 0, cut.start()) + 1, "the list was printed with a part left out. Save it whole."
            )
        quote = "'" if text.lstrip().startswith("'") else quote
    texts = text.split("\n")
    bare = re.sub(f"{quote}[^{quote}]*{quote}", "", text)
    delimiter = next((mark for mark in "\t;" if mark in bare and _separates(mark, bare)), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    lines, number = [], 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                lines.append(_Line(number, texts[number - 1].strip(), cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise _Wrong(number, f"{error}. Check its quotes, and put one index or key on a line.") from None
    return lines


def _separates(mark: str, text: str) -> bool:
    """Whether the mark parts cells, and is not just a stray one in a file of commas."""
    lines = [line.strip(" ") for line in text.split("\n") if line.strip()]
    return sum(mark in line for line in lines) >= sum("," in line for line in lines)


def _values(lines: list[_Line]) -> list[int] | list[str]:
    for at, line in enumerate(lines[:10]):
        names = [cell.lower().replace(" ", "_") for cell in line.cells]
        header = next((name for name in (*_INDEX_HEADERS, *_KEY_HEADERS) if name in names), None)
        if header:
            cells = _column(lines[at + 1 :], line, names.index(header))
            if header in _INDEX_HEADERS:
                return _with_keys([_index(*cell) for cell in cells], lines[at + 1 :], names)
            return [unguarded(text) for _, text in cells]
        if not _is_title(line):
            break
    numeric = [any(_NUMBER.fullmatch(cell) or _NUMBERS.fullmatch(cell) for cell in line.cells) for line in lines]
    if not any(numeric):
        return [cell for line in lines for cell in line.cells if cell]
    if not numeric[0] and lines[0].text.lstrip('"')[0].isalpha():
        if sum(map(bool, lines[0].cells)) > 1:
            raise _Wrong(lines[0].number, "no column is named index or key. Rename the one that is meant.")
        if not _has_typo(lines[0]):
            lines = lines[1:]
    return [_index(*cell) for cell in _all_cells(lines)]


def _with_keys(indices: list[int], lines: list[_Line], names: list[str]) -> list[int]:
    if "key" not in names:
        return indices
    at = names.index("key")
    keys = (unguarded(line.cells[at]) if at < len(line.cells) else "" for line in lines)
    return list(map(_keyed, indices, keys))


def _has_typo(first: _Line) -> bool:
    """Whether a first line that is no number is more like a mistyped index or a stray key than like a heading."""
    text = first.text.strip('"')
    is_like_path = bool(_LIKE_A_PATH.search(text))
    if not is_like_path and not re.search("[0-9]", text):
        return False
    if " " not in text and (is_like_path or sum(map(str.isalpha, text)) <= 2):
        return True
    if not _is_title(first):
        warn(f"The first line, {text[:80]!r}, is taken for a heading and left out. Write `index` there if it is one.")
    return False


def _is_title(line: _Line) -> bool:
    """Whether it is one cell of several words, such as "Samples to drop"."""
    return sum(map(bool, line.cells)) == 1 and bool(re.search(r"[^\W\d] ", line.text))


def _column(lines: list[_Line], header: _Line, at: int) -> list[tuple[int, str]]:
    """The cells under the header's cell number `at`, each with the number of its line."""
    if len(header.cells) == 1:
        if header.cells[0].lower() in _KEY_HEADERS:
            return [(line.number, cell) for line in lines for cell in line.cells if cell]
        return _all_cells(lines)
    for line in lines:
        if len(line.cells) <= at or not line.cells[at] or any(line.cells[len(header.cells) :]):
            why = f"it does not fit the header on line {header.number}, or has no {header.cells[at]}"
            raise _Wrong(line.number, f"{why}. Complete the line, or remove it.")
    if lines and (last := lines[-1].cells[at]).lower().rstrip(":") in _TOTALS:
        raise _Wrong(
            lines[-1].number, f"{last!r} looks like a row of totals. Remove it or, if it is a key, move it up."
        )
    return [(line.number, line.cells[at]) for line in lines]


def _all_cells(lines: list[_Line]) -> list[tuple[int, str]]:
    """Every number in a file that names no column. A layout that could mean other numbers is refused."""
    grouped = [line for line in lines if _GROUPED.fullmatch(line.text)]
    in_one_column = len(lines) > 1 and all(_GROUPED.fullmatch(line.text) or line.text.isdigit() for line in lines)
    for line in grouped:
        if in_one_column or re.search(r"[,\s]0", line.text):
            raise _Wrong(
                line.number,
                f"{line.text!r} may be one index or several. Put one on a line, with no thousands separator.",
            )
    pairs = all(len(line.cells) == 2 and all(line.cells) for line in lines)
    spaced_pairs = all(len(line.cells) == 1 and len(line.text.split()) == 2 for line in lines)
    # pandas writes its row numbers under an empty first heading.
    with_row_numbers = len(lines) > 1 and not lines[0].cells[0] and all(line.cells[0] for line in lines[1:])
    if with_row_numbers or (len(lines) > 1 and (pairs or spaced_pairs)):
        raise _Wrong(lines[0].number, "this table does not say which column is meant. Head that one with index.")
    return [
        (line.number, word)
        for line in lines
        for cell in line.cells
        for word in (cell.split() if _NUMBERS.fullmatch(cell) else [cell])
        if word
    ]


def _index(line: int, text: str) -> int:
    if re.fullmatch(r"[0-9]{1,18}|0[0-9]{18,}", text) and len(text.lstrip("0")) <= 18:
        return _keyed(int(text[-18:]), text) if text[0] == "0" and len(text) > 1 else int(text)
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text):
        raise _Wrong(line, f"{text!r} may have a decimal point or a thousands separator. Write digits only.")
    # A spreadsheet rounds a long number to 1.23457E+11, and its last digits are lost.
    if _NUMBER.fullmatch(text) and not re.search(r"E\+", text):
        number = Decimal(text)
        if 0 <= number < 2**63 and number == number.to_integral_value():
            return int(number)
    raise _Wrong(
        line,
        f"{text[:80]!r} is not an index, which is a whole number from 0 on. "
        "Correct it or, if the file holds keys, make `key` its first line. An export needs `--rows samples`.",
    )
