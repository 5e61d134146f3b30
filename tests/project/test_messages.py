"""docs/messages.md quotes only what the source says, and has a row for each warning."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/messages.md").read_text()
FIELD = "\0"
"""Stands for what an f-string fills in, so that no fragment can reach across it."""


@pytest.fixture(scope="module")
def modules():
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in sorted(ROOT.glob("ledger/**/*.py"))}


def fragments(page, mark=""):
    """What is quoted in the first column of the rows that begin with `mark`."""
    cells = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    return [fragment for cell in cells if cell.startswith(mark) for fragment in re.findall(r"`([^`]+)`", cell)]


def strings(node):
    """The strings under `node`, without docstrings. The parser has already joined neighbouring literals."""
    match node:
        case ast.Expr(ast.Constant()):
            pass
        case ast.Constant(str(text)):
            yield text
        case ast.JoinedStr(parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else FIELD for part in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings(child)


def literal_warnings(module):
    """The line and text of each warning that is written in its call, or in a constant of the module."""
    constants = {ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)}
    for node in ast.walk(module):
        match node:
            case ast.Call(ast.Name("warn" | "warn_from_thread"), [message]):
                text = FIELD.join(strings(constants.get(ast.unparse(message), message)))
                if re.search(r"\w", text):
                    yield node.lineno, text


def not_in_source(page, modules):
    source = FIELD.join(text for module in modules.values() for text in strings(module))
    return [fragment for fragment in fragments(page) if fragment not in source]


def without_row(page, modules):
    quoted = fragments(page, mark="**Warning")
    return [
        f"{name}:{line}"
        for name, module in modules.items()
        for line, text in literal_warnings(module)
        if not any(fragment in text for fragment in quoted)
    ]


def test_each_fragment_is_in_the_source(modules):
    assert fragments(PAGE)
    assert not_in_source(PAGE, modules) == []


def test_each_warning_has_a_row(modules):
    assert any(list(literal_warnings(module)) for module in modules.values())
    assert without_row(PAGE, modules) == []


SOURCE = '''"""Only a docstring."""
LATE = "The rank is late."
warn(f"The disk {path} is " "nearly full.")
warn(LATE)
warn_from_thread("The bucket is away.")
warn(problem)
'''
ROWS = """
| **Warning:** `is nearly full`, `The disk is nearly full` | `cause` | `remedy` |
| `The bucket is away`, `Only a docstring` | cause | remedy |
"""


def test_a_fragment_is_not_found_across_a_field_or_in_a_docstring():
    assert not_in_source(ROWS, {"a.py": ast.parse(SOURCE)}) == ["The disk is nearly full", "Only a docstring"]


def test_a_warning_is_found_that_has_no_row_or_only_that_of_an_error():
    assert without_row(ROWS, {"a.py": ast.parse(SOURCE)}) == ["a.py:4", "a.py:5"]
