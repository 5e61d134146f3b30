"""The output that a page of the manual shows is what its examples print."""

import io
import re
import shlex
from contextlib import redirect_stdout

import pytest

from ledger.cli import main

# Times, losses and hashes of weights differ between machines, and the widths of columns with them.
VARYING = re.compile(r"\d{4}-\d\d-\d\dT[\d:+]+|\d+\.\d+|\b[0-9a-f]{64}\b|─+")


def lines_of(text):
    return [" ".join(VARYING.sub("#", line).split()) for line in text.splitlines() if line.strip()]


def assert_shown(shown, printed):
    """A line of three dots stands for any lines, so a page can leave out those with a host or a path."""
    pattern = "".join(r"(.*\n)*" if line == "..." else re.escape(f"{line}\n") for line in lines_of(shown))
    assert re.fullmatch(pattern, "".join(f"{line}\n" for line in lines_of(printed))), f"{shown}\nis not\n{printed}"


def run_console(block):
    """Run the block's `ledger` commands. One that has no lines under it may print anything."""
    for command, shown in re.findall(r"^\$ ledger (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output, pytest.raises(SystemExit) as ended:
            main(shlex.split(command.partition(" > ")[0]))
        assert not ended.value.code, command
        output.seek(0)
        assert_shown(shown or "...", output.read())
