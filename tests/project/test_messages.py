"""docs/messages.md quotes only what the source says."""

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


def fragments(page):
    """What is quoted in the first column of the table."""
    cells = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    return [fragment for cell in cells for fragment in re.findall(r"`([^`]+)`", cell)]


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


def not_in_source(page, modules):
    source = FIELD.join(text for module in modules.values() for text in strings(module))
    return [fragment for fragment in fragments(page) if fragment not in source]


def test_each_fragment_is_in_the_source(modules):
    assert fragments(PAGE)
    assert not_in_source(PAGE, modules) == []


SOURCE = '''"""Only a docstring."""
warn(f"The disk {path} is " "nearly full.")
warn_from_thread("The bucket is away.")
'''
ROWS = """
| `is nearly full`, `The disk is nearly full` | `cause` | `remedy` |
| `The bucket is away`, `Only a docstring` | cause | remedy |
"""


def test_a_fragment_is_not_found_across_a_field_or_in_a_docstring():
    assert not_in_source(ROWS, {"a.py": ast.parse(SOURCE)}) == ["The disk is nearly full", "Only a docstring"]
