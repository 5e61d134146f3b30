"""Reading a list of indices or keys from a text file: plain lines, a CSV table, or a printed list or tensor."""

import operator
import re
from decimal import Decimal
from typing import Any, NamedTuple, SupportsIndex

from ledger.errors import LedgerError, warn
from ledger.format.paths import PathLike, expanded
from ledger.reading.text.written_keys import QUOTED_CELL, STRING, key_in_cell, key_in_string, unquoted

_MOST_BYTES = 64 << 20
"""Some eight million indices. Parsing takes many times a file's size in memory."""
_LINE_END = re.compile(r"\r\n?|\n")
_COMMENT = re.compile(r"(?<![^\r\n])(?:[^\S\r\n]*(?:#|//)(?!\S)[^\r\n]*|sep=.|```[^\r\n]*)(?![^\r\n])")
_TOTALS = ("total", "totals", "grand total", "sum")
_INDEX_HEADERS = ("index", "indices", "idx", "sample_index")
_KEY_HEADERS = ("key", "keys", "path", "paths", "file", "files", "filename", "file_name", "name")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]{1,3})?")
_NUMBERS = re.compile(rf"{_NUMBER.pattern}(\s+{_NUMBER.pattern})+")
_MISSING = re.compile(r"[+-]?(?:nan|inf|infinity|n/?a|none|null)", re.IGNORECASE)
_VALUE = re.compile(rf".*\d.*|#.*|[+-]?|{_MISSING.pattern}", re.IGNORECASE)
"""What a column of numbers may hold: anything with a digit, a spreadsheet's error, or a word for a missing value."""
# Lists as JSON, Python, numpy or torch print them.
_OPENING = r"\s*(?:tensor\(|array\()?"
_OPTIONS = r"(?:,\s*\w+=(?:\([0-9]+,\)|[^\s,)]+))*\)?\s*"
_LIST = re.compile(rf"{_OPENING}[\[{{]([^\[\]{{}}]*)[\]}}]{_OPTIONS}")
_SCALAR = re.compile(r"(?:np\.\w+|tensor)\(([0-9]+)[^()]*\)")
_NESTED = re.compile(rf"{_OPENING}\[\s*[\[({{]")
_WRAPPER = r"(?:np\.str_|\w*Path)\("
_KEY_LIST_START = re.compile(rf"""{_OPENING}[\[({{]\s*(?=(?:{_WRAPPER})?b?['"])""")
_KEY_LIST_ITEM = re.compile(rf"(?P<wrapper>{_WRAPPER})?(?P<string>{STRING})(?(wrapper)\))\s*(?P<comma>,?)\s*")
_KEY_LIST_END = re.compile(rf"[\])}}]{_OPTIONS}")
_PART_OF_A_LIST = re.compile(r"""(?:\w+ ?[=:] ?)?\[(?:['"]|$)""")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,\s][0-9]{3})+")
"""A number with thousands separators, such as 1,234. It could also be several numbers."""
_LIKE_A_PATH = re.compile(r"/|\.\w{1,8}$")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,7}$")

_LEFT_OUT = "the list was printed with a part left out. Save it whole."
_NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8, or export to .csv."
_SAVE_AS_JSON = "Save one list of strings with json.dump or, if this line is a key, put it in double quotes."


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
    """Without quotes and outer spaces, as numbers and headings are read."""
    written: list[str]
    """The same cells as they stand in the file, from which keys are read."""


class _Wrong(Exception):
    """A line that cannot be understood. `read_indices` turns it into an error that names the file."""

    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")


def read_indices(path: PathLike) -> list[int] | list[str]:
    """The indices or keys in a text file, in the file's order.

    They stand one on a line, or apart by commas, or in the `index` or `key` column of a table. In a JSON or Python
    list, every string is a key. Given to a stream, a number keeps its leading zeros, and a table with both columns
    goes by its keys.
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
        return _parse(_text(data))
    except _Wrong as wrong:
        raise LedgerError(f"{path}, {wrong}") from None


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig").removesuffix("\x1a")
    except UnicodeDecodeError as error:
        raise _Wrong(len((error.object[: error.start] + b".").splitlines()), _NOT_UTF8) from None


def _line_at(text: str, at: int) -> int:
    return len(_LINE_END.findall(text, 0, at)) + 1


def _parse(text: str) -> list[int] | list[str]:
    # A quoted cell may have a line that looks like a comment. So only lists are read from this text.
    bare = _COMMENT.sub("", _LINE_END.sub("\n", text))
    if _NESTED.match(bare):
        raise _Wrong(1, "this is a list of lists or objects. Flatten it, or keep the column that is meant.")
    if start := _KEY_LIST_START.match(bare):
        return _listed_keys(bare, start.end())
    if listed := _LIST.fullmatch(bare):
        text = "\n" * bare.count("\n", 0, listed.start(1)) + _SCALAR.sub(r"\1", listed[1])
        if cut := re.search(r"(?<![^\s,])\.\.\.(?![^\s,])", text):
            raise _Wrong(_line_at(text, cut.start()), _LEFT_OUT)
    return _values(_lines(text))


def _listed_keys(text: str, at: int) -> list[str]:
    """The strings of a list, from the first one at `at`. Commas part them all or, as numpy prints them, none."""
    start, keys, commas = at, [], []
    while item := _KEY_LIST_ITEM.match(text, at):
        keys.append(key_in_string(item["string"]))
        commas.append(bool(item["comma"]))
        at = item.end()
    if text.startswith("...", at):
        raise _Wrong(_line_at(text, at), _LEFT_OUT)
    if not _KEY_LIST_END.fullmatch(text, at):
        found = repr(text[at : at + 40]) if text[at:] else "the end of the file"
        raise _Wrong(_line_at(text, at), f"this list of keys cannot be read from {found} on. {_SAVE_AS_JSON}")
    # pprint cuts a long string after a space, and puts each part on a line.
    may_be_one_key = text.count("\n", start, at) >= len(keys) - 1 and all(key[-1:].isspace() for key in keys[:-1])
    if not all(commas[:-1]) and (any(commas) or may_be_one_key):
        raise _Wrong(
            _line_at(text, start), f"strings with no comma between them may be one key or two. {_SAVE_AS_JSON}"
        )
    return keys


def _lines(text: str) -> list[_Line]:
    """The lines that hold something. The `csv` module does not tell which cells were quoted, and keys need that."""
    bare = _LINE_END.sub("\n", re.sub(f"{_COMMENT.pattern}|{QUOTED_CELL}", "", text))
    delimiter = next((mark for mark in "\t;" if mark in bare and _separates(mark, bare)), ",")
    spaces = rf"[^\S\r\n{delimiter}]*+"
    cell = rf'{spaces}(?:(?P<quoted>{QUOTED_CELL}){spaces}|(?!")(?P<plain>[^\r\n{delimiter}]*))'
    pattern = re.compile(rf"(?:{_COMMENT.pattern}|{cell})(?P<end>{delimiter}|\r\n?|\n|\Z)")
    lines, written = list[_Line](), list[str]()
    number, start, at = 1, 0, 0
    while at < len(text) or written:
        if not (found := pattern.match(text, at)):
            raise _Wrong(number, "a quoted cell does not end. Check its quotes, and put one index or key on a line.")
        quoted, plain, at = found["quoted"], (found["plain"] or "").strip(), found.end()
        if "\0" in plain:
            raise _Wrong(number, _NOT_UTF8)
        # Programs that quote every cell write an empty one as "".
        written.append(quoted if quoted and quoted != '""' else plain)
        if found["end"] != delimiter:
            line = text[start:at].strip()
            has_quotes = '"' in line
            if any(written):
                cells = [unquoted(text).strip() for text in written] if has_quotes else written
                lines.append(_Line(number, line, cells, written))
            number += _line_at(line, len(line)) if has_quotes else 1
            written, start = [], at
    return lines


def _separates(mark: str, text: str) -> bool:
    """Whether the mark parts cells, and is not just a stray one in a file of commas."""
    lines = [line.strip(" ") for line in text.split("\n") if line.strip()]
    return sum(mark in line for line in lines) >= sum("," in line for line in lines)


def _values(lines: list[_Line]) -> list[int] | list[str]:
    if (at := _header_at(lines)) is not None:
        return _under(lines[at], lines[at + 1 :])
    numeric = [any(_NUMBER.fullmatch(cell) or _NUMBERS.fullmatch(cell) for cell in line.cells) for line in lines]
    if not any(numeric):
        return [_key(line, cell, is_guarded=False) for line in lines for cell in line.written if cell]
    if not numeric[0] and lines[0].text.lstrip('"')[:1].isalpha():
        if sum(map(bool, lines[0].cells)) > 1:
            raise _Wrong(lines[0].number, "no column is named index or key. Rename the one that is meant.")
        if not _has_typo(lines[0]):
            lines = lines[1:]
    return [_index(*cell) for cell in _all_cells(lines)]


def _headings(line: _Line) -> list[str]:
    return [cell.lower().replace(" ", "_") for cell in line.cells]


def _chosen_heading(line: _Line) -> str | None:
    headings = _headings(line)
    return next((name for name in (*_INDEX_HEADERS, *_KEY_HEADERS) if name in headings), None)


def _header_at(lines: list[_Line]) -> int | None:
    """Which line is the header. Only titles may stand above it, since anything else could be keys."""
    for at, line in enumerate(lines[:10]):
        if not (heading := _chosen_heading(line)):
            continue
        above = [earlier for earlier in lines[:at] if not _is_title(earlier)]
        is_one_column = len(line.cells) == 1
        if is_one_column and heading in _KEY_HEADERS:  # a file name with a space in it looks like a title
            above += [earlier for earlier in lines[:at] if _FILE_SUFFIX.search(earlier.cells[0])]
        if not above:
            return at
        if not is_one_column or heading in ("key", "index"):  # a lone `name` or `file` further down is just a key
            raise _Wrong(
                above[0].number,
                f"it stands above the header on line {line.number}, and may be part of it or hold keys. Leave one "
                "header row at the top or, if all lines hold keys, make `key` the first line.",
            )
    return None


def _under(header: _Line, rows: list[_Line]) -> list[int] | list[str]:
    """The indices or keys of a table."""
    headings, heading = _headings(header), _chosen_heading(header) or ""
    if len(headings) == 1:
        if heading in _INDEX_HEADERS:
            return [_index(*cell) for cell in _all_cells(rows)]
        return [_key(row, cell) for row in rows for cell in row.written if cell]
    at = headings.index(heading)
    _check_column(header, rows, at)
    if heading in _KEY_HEADERS:
        _check_one_header_row(header, rows, at)
        return [_key(row, row.written[at]) for row in rows]
    indices = [_index(row.number, row.cells[at]) for row in rows]
    if "key" not in headings:
        return indices
    at = headings.index("key")
    keys = (key_in_cell(row.written[at], is_guarded=True) if at < len(row.written) else "" for row in rows)
    return list[int](map(_keyed, indices, keys))


def _key(line: _Line, cell: str, *, is_guarded: bool = True) -> str:
    if _PART_OF_A_LIST.match(cell):
        raise _Wrong(line.number, f"a list of keys begins here, after other text. {_SAVE_AS_JSON}")
    return key_in_cell(cell, is_guarded=is_guarded)


def _has_typo(first: _Line) -> bool:
    """Whether a first line that is no number is more like a mistyped index or a stray key than like a heading."""
    text = first.text.strip('"')
    is_like_path = bool(_LIKE_A_PATH.search(text))
    if not is_like_path and not re.search("[0-9]", text):
        return bool(_MISSING.fullmatch(text))
    if " " not in text and (is_like_path or sum(map(str.isalpha, text)) <= 2):
        return True
    if not _is_title(first) or re.fullmatch(r"\S+ +[0-9]+", text):  # such as `sample 17`
        warn(f"The first line, {text[:80]!r}, is taken for a heading and left out. Write `index` there if it is one.")
    return False


def _is_title(line: _Line) -> bool:
    """Whether it is one cell of several words, such as "Samples to drop"."""
    return sum(map(bool, line.cells)) == 1 and bool(re.search(r"[^\W\d] ", line.text))


def _check_column(header: _Line, rows: list[_Line], at: int) -> None:
    """Raise unless each row has a sample under the header's cell number `at`."""
    for row in rows:
        if len(row.cells) <= at or not row.written[at] or any(row.cells[len(header.cells) :]):
            why = f"it does not fit the header on line {header.number}, or has no {header.cells[at]}"
            raise _Wrong(row.number, f"{why}. Complete the line, or remove it.")
    if rows and (last := rows[-1].cells[at]).lower().rstrip(":") in _TOTALS:
        raise _Wrong(rows[-1].number, f"{last!r} looks like a row of totals. Remove it or, if it is a key, move it up.")


def _check_one_header_row(header: _Line, rows: list[_Line], key_at: int) -> None:
    """Raise if the first row has a word, such as a unit, above a column of numbers. Its key would be a heading."""
    for at, cell in enumerate(rows[0].cells if len(rows) > 1 else ()):
        is_word = not _VALUE.fullmatch(cell)
        if at != key_at and is_word and all(_has_number(row, at) for row in rows[1:]):
            raise _Wrong(
                rows[0].number,
                f"{cell[:80]!r} stands above numbers, so this looks like a second row of the header on line "
                f"{header.number}. Remove it or, if it holds a key, move it down.",
            )


def _has_number(row: _Line, at: int) -> bool:
    return at < len(row.cells) and bool(_NUMBER.fullmatch(row.cells[at].replace(",", ".")))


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
