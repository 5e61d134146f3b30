"""The output that the guides show is what their examples print."""

import re
import shlex
import warnings

import pytest

from tests.project.test_docs import ROOT

GUIDES = "changing-data", "loops", "recording", "replaying", "resuming", "streams"


def in_one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize("guide", GUIDES)
def test_the_output_is_real(guide, tmp_path, monkeypatch, capsys, command):
    """A `text` block is what the Python block before it prints, or part of a warning that it gives."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / f"docs/{guide}.md").read_text()
    namespace, printed, warned = {"__name__": __name__}, "", []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            with warnings.catch_warnings(record=True, action="always") as warned:
                exec(compile(text, guide, "exec"), namespace)
            printed = capsys.readouterr().out
        elif language == "text":
            assert text == printed or any(in_one_line(text) in str(one.message) for one in warned), printed
        elif language == "console":
            for line, shown in re.findall(r"^\$ ledger (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                assert in_one_line(shown) == in_one_line(command(*shlex.split(line)).out)
